"""What the tests share."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(name):
    """A program's path. CI installs every one, so there a missing one is a failure and not a skip."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CALIBSERVE_TEST_ALL") else pytest.skip)(f"{name} is not on PATH; see .ci/run")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return outcome


@contextmanager
def background(command, folder):
    """A third-party server, logging to a file in `folder`."""
    with (folder / f"{Path(command[0]).name}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
