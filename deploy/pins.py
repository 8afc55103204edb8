"""Print the image's pinned requirements: what this environment has of calibserve's dependencies, at any depth."""

from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Each build of torch pins its own CUDA libraries, and the CPU build has none.
CHOSEN_BY_TORCH = ("cuda-", "nvidia-", "triton")


def needs(name: str, extras: set[str]) -> set[str]:
    found = set()
    for each in map(Requirement, requires(name) or []):
        applies = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras or {""})
        if applies and not each.name.startswith(CHOSEN_BY_TORCH):
            found |= {canonicalize_name(each.name), *needs(each.name, each.extras)}
    return found


if __name__ == "__main__":
    print("# Written by `make pins`.")
    for package in sorted(needs("calibserve", set())):
        print(f"{package}=={version(package).partition('+')[0]}")
