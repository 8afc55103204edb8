import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from random import Random

import pytest

from calibserve.service.cli.main import main
from support.data import validation_file, write_model
from support.postgres import Postgres
from support.server import Server


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("CALIBSERVE_TEST_DATA")):
        pytest.skip("CALIBSERVE_TEST_DATA names no folder of real logits and images; see docs/contributing.md")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def real_images(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    subprocess.run([sys.executable, test_data / "unpack.py", folder, "cifar100-test", "svhn"], check=True)
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """The tiny model at calibration version 1, shared by the tests that change nothing."""
    with Server(tmp_path_factory.mktemp("server"), "--model", tiny_model) as running:
        assert running.refit(validation_file()).status_code == 201
        yield running


@pytest.fixture
def serve(tmp_path):
    """Starts servers of a test's own, which share a folder and so a default store."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Server(tmp_path, *flags, **options))


@pytest.fixture
def postgres():
    with Postgres() as database:
        yield database


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres").url


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder of its own. Returns what it printed, or with `fails`, its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert status == int(fails), printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture
def mutations():
    """Seeded damage, mostly near a file's ends where its headers are. CALIBSERVE_TEST_FUZZ asks for more cases."""
    pieces = [
        b"",
        b"\0",
        b"\xff" * 4,
        b"-",
        b"9" * 12,
        b'"',
        b",",
        b";",
        b"\n",
        b"[",
        b"]",
        b"{}",
        b"null",
        b"1e999",
        b"O",
    ]

    def mutations(original):
        random = Random(0)
        for _ in range(int(os.environ.get("CALIBSERVE_TEST_FUZZ", 150))):
            data = bytearray(original)
            for _ in range(random.randint(1, 3)):
                at = random.choice(
                    [random.randrange(200), len(data) - random.randrange(200), random.randrange(len(original))]
                )
                piece = random.choice([*pieces, *[random.randbytes(1)] * 10])
                data[at : at + random.choice([len(piece), len(piece), 0, 1, 30])] = piece
            yield bytes(data[: random.randrange(len(original))] if random.random() < 0.05 else data)

    return mutations
