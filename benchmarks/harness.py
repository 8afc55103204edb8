"""What the benchmarks share: a fair clock, the data, and a way to print."""

import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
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


def data_folder():
    if not (folder := os.environ.get("CALIBSERVE_TEST_DATA")):
        raise SystemExit("Set CALIBSERVE_TEST_DATA to the folder of real logits and images; see docs/contributing.md.")
    return Path(folder).resolve()


def real_images():
    """CIFAR-100's test split and the SVHN crops as class folders, unpacked once."""
    folder = Path(__file__).resolve().parents[1] / "build" / "images"
    if not (folder / "svhn").exists():
        subprocess.run([sys.executable, data_folder() / "unpack.py", folder, "cifar100-test", "svhn"], check=True)
    return folder


def collected(name):
    """The bundled model's logits for one of those folders, collected once."""
    path = real_images() / f"{name}.npz"
    if not path.exists():
        command = [sys.executable, "-m", "calibserve.service", "collect", real_images() / name, "-o", path]
        subprocess.run(command + ["--unlabelled"] * (name == "svhn"), check=True)
    return path


def noisy_stack(rows, passes, classes=100):
    """The RepVGG logits plus unit noise. More rows repeat them; more classes add ones that are rarely likely."""
    arrays = np.load(data_folder() / "logits" / "cifar100-repvgg-a2.npz")
    chosen = np.arange(rows) % len(arrays["labels"])
    means = torch.nn.functional.pad(torch.tensor(arrays["logits"][chosen]), (0, classes - 100), value=-2)
    logits = torch.randn(rows, passes, classes, generator=torch.Generator().manual_seed(0))
    return logits.mul_(passes > 1).add_(means[:, None]), torch.tensor(arrays["labels"][chosen])
