"""Which device to run on, and with how many threads."""

import math
import os
from pathlib import Path

import torch

from .errors import ModelError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ModelError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:INDEX")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPU(s); use --device cpu")
    return torch.device("cuda", int(index or 0))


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
