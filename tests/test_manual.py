"""The manual's commands and examples, as they are written, against the bundled model and real images."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from calibserve.models.loading.card import Card
from calibserve.models.loading.model import BUNDLED
from support import ROOT, free_port, program
from support.server import COMMAND, TOKEN, Server, clean_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tests have an installation and a server already.
SETS_UP = re.compile(r"^(make|pip|export|source) |calibserve serve")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def newcomer(real_images, tmp_path_factory):
    """A server, in a folder with the files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("newcomer")
    Image.open(real_images / "cifar100-test/sunflower/085.png").save(folder / "photo.jpg", quality=95)
    for name, files in {"validation": "cifar100-test/*/08?.png", "other-images": "svhn/*/00?.png"}.items():
        for file in real_images.glob(files):
            (folder / name / file.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / name / file.parent.name / file.name).symlink_to(file)
    with Server(folder) as server:
        yield server


def run(server, *command):
    here = [part.replace("localhost:8000", f"127.0.0.1:{server.port}") for part in command]
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    environment = clean_environment(CALIBSERVE_ADMIN_TOKEN=TOKEN, PATH=path, no_proxy="*")
    return subprocess.check_output(here, cwd=server.folder, env=environment, text=True)


def follow(server, page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if not SETS_UP.search(line)]
    return shell(server, lines)


def shell(server, lines):
    strict_curl = f'curl() {{ {program("curl")} -sS --fail-with-body "$@"; echo; }}'
    return run(server, "bash", "-eo", "pipefail", "-c", "\n".join([strict_curl, *lines]))


@pytest.fixture(scope="module")
def after_the_readme(newcomer):
    return follow(newcomer, "README.md")


def test_the_readme_predicts_refits_and_watches(newcomer, after_the_readme):
    first, refit, second = (json.loads(line) for line in after_the_readme.splitlines() if line.startswith("{"))
    assert first["predictions"][0]["label"] == second["predictions"][0]["label"] == "sunflower"
    assert (first["calibration"]["version"], refit["activated"], second["calibration"]["version"]) == (1, True, 2)
    assert 'calibserve_entropy_nats_count{approach="3"} 2.0' in after_the_readme


def test_the_refitting_page_and_the_api_page(newcomer, after_the_readme):
    assert '"cause":"refit"' in follow(newcomer, "docs/refitting.md")
    assert newcomer.version() == 4
    assert "image/svg+xml" in (newcomer.folder / "report.html").read_text(encoding="utf-8")
    assert follow(newcomer, "docs/api.md").count('"label":"sunflower","class_index":82,"confidence"') == 4


def test_the_commands_page(newcomer, after_the_readme):
    assert "sunflower" in follow(newcomer, "docs/commands.md")


def test_the_python_examples(newcomer, after_the_readme):
    examples = [block for page in PAGES for block in blocks(page, "python")]
    assert "sunflower" in run(newcomer, sys.executable, "-c", "\n".join(examples))


def test_the_tutorial(newcomer, tmp_path):
    for name in ("validation", "photo.jpg"):
        (tmp_path / name).symlink_to(newcomer.folder / name)
    (folder := tmp_path / "my-model").mkdir()
    (folder / "net.py").write_text("from calibserve.models.architectures import small\nbuild = lambda: small(100)")
    weights = {f"module.{name}": value for name, value in load_file(BUNDLED / "weights.safetensors").items()}
    torch.save({"epoch": 30, "state_dict": weights}, folder / "checkpoint.pt")
    shutil.copy(BUNDLED / "labels.txt", folder)
    place = SimpleNamespace(folder=tmp_path, port=free_port())
    stops_the_service = f"export CALIBSERVE_PORT={place.port}; trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"
    printed = shell(place, [stops_the_service, *blocks("docs/tutorial.md", "sh")])
    assert '"decision": "accept"' in printed
    assert '{"stored":1,"rejected":[]}' in printed
    assert '"labelled":1,"accuracy":1.0' in printed


def test_the_example_card_is_one():
    (example,) = blocks("docs/own-model.md", "toml")
    assert Card.model_validate(tomllib.loads(example)).input_size == 32


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
