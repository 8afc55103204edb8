"""What the benchmarks share: a fair clock, and a way to print."""

import platform
import statistics
import time
from pathlib import Path

import torch
from tabulate import tabulate

from calibserve.models.hardware import usable_threads


def median_seconds(contenders, budget=2.0, least=3):
    """Time each callable in turns, so that drift in the machine's speed falls on all alike."""
    for run in contenders.values():
        run()
    times = {name: [] for name in contenders}
    for _ in range(least):
        for name, run in contenders.items():
            deadline = time.perf_counter() + budget / least
            while True:
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > deadline:
                    break
    return {name: statistics.median(each) for name, each in times.items()}


def show(title, rows):
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.4g')}", flush=True)


def describe_machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    processor = names[0] if names else platform.processor()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"{processor} ({instructions}), {usable_threads()} threads{gpu}, torch {torch.__version__}")
