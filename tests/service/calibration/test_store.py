"""The store's own rules, and the files of format 1, which every later release must open whole."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy

from calibserve.calibrators import Calibration, fit, read_validation
from calibserve.models.loading.model import load_model
from calibserve.service.calibration.store import IN_MEMORY, Store
from calibserve.service.errors import StoreError
from support import ROOT
from support.data import synthetic

STORED = ROOT / "tests" / "stored" / "format-1"


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres").url


def test_a_version_is_not_activated_over_one_that_it_was_not_compared_with():
    store, calibration = Store(IN_MEMORY, "model"), fit(*synthetic(100))
    assert store.add(calibration, "first", True, over=None)[1]
    version, activated = store.add(calibration, "second", True, over=None)
    assert (version.number, activated, store.active_number()) == (2, False, 1)
    assert "during the refit" in version.reason


def test_writers_on_many_connections_take_turns(url):
    calibration = fit(*synthetic(100))

    def write(_):
        store = Store(url, "model")
        store.seed(calibration, "shipped")
        return store.add(calibration, "refit", True)[0].number

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(write, range(16))) == list(range(2, 18))


def test_a_newer_or_foreign_store_is_left_alone(tmp_path):
    Store(f"sqlite:///{tmp_path}/a.db", "model")
    with sqlite3.connect(tmp_path / "a.db") as connection:
        connection.execute("UPDATE calibserve_meta SET format = 2")
    (tmp_path / "notes.txt").write_text("not a database, and long enough to show it" * 9)
    for url, cause in [
        (f"sqlite:///{tmp_path}/a.db", "upgrade"),
        (f"sqlite:///{tmp_path}/notes.txt", "not a database"),
        ("a.db", "sqlite:///FILE"),
    ]:
        with pytest.raises(StoreError, match=cause):
            Store(url, "model")


def test_a_format_1_store_serves_what_it_served(url, serve):
    dump = (STORED / "store.sql").read_text()
    if url.startswith("postgresql"):  # Its one difference: a sequence gives the ids that SQLite's row ids give.
        dump = dump.replace("id INTEGER", "id SERIAL") + "SELECT setval('calibserve_activations_id_seq', 5);\n"
    with sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:")).begin() as connection:
        for statement in dump.split(";\n")[:-1]:
            connection.exec_driver_sql(statement)
    server = serve("--model", STORED / "model", "--store", url)
    expected = json.loads((STORED / "answers.json").read_text())
    image = (STORED / "image.png").read_bytes()
    assert server.version() == 3
    assert server.admin("POST", "rollback").json()["version"] == 2
    for version, answer in expected.items():
        server.admin("POST", f"calibrations/{version}/activate")
        assert server.probabilities(image) == pytest.approx(answer, abs=1e-5)
    assert server.refit((STORED / "logits.npz").read_bytes()).status_code == 201


def test_format_1_files_open():
    data, calibration = read_validation(STORED / "logits.npz"), Calibration.load(STORED / "calibration.json")
    assert data.fingerprint == calibration.fingerprint == load_model(str(STORED / "model")).fingerprint()
    assert data.digest() == calibration.data_digest
    assert np.mean(calibration.predict(data.logits.numpy()).entropy_percentile) == pytest.approx(0.5, abs=0.02)
