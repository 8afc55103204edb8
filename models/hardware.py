"""Which device to run on, and with how many threads."""

import logging
import math
import os
import warnings
from pathlib import Path

import torch

from .errors import ModelError

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """The device that `--device` names. A GPU is tried out, and becomes the calling thread's current one."""
    if name != "auto":
        return _open_device(name)
    with warnings.catch_warnings(action="ignore"):  # If a GPU is there but unusable, opening it gives the reason.
        has_gpu = torch.cuda.device_count() > 0
    try:
        return _open_device("cuda" if has_gpu else "cpu")
    except ModelError as error:
        log.warning("running on the CPU, because %s", error)
        return torch.device("cpu")


def _open_device(name: str) -> torch.device:
    unknown = ModelError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:INDEX")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or str(device) != name:  # torch wraps an index above 127 round.
        raise unknown
    device = torch.device("cuda", device.index or 0)
    if device.index >= (count := torch.cuda.device_count()):
        raise ModelError(f"there is no device {name}: torch sees {count} GPU(s); use --device cpu")
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        reason, _, _ = str(error).partition("\n")
        raise ModelError(
            f"the device {name} cannot be used by this build of PyTorch, which is for CUDA {torch.version.cuda} "
            f"(CUDA 13 needs driver 580 or later): {reason}"
        ) from None
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a type for its own allocator's failures, but CUDA, cuDNN and cuBLAS report theirs only in words."""
    signs = ("CUDA error: out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def usable_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use. A container sees all of its host's, but is throttled past its quota."""
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        if (cgroup / files[0]).exists():
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, math.floor(int(quota) / int(period))))
    return cores
