"""The store's own rules, and the stored files of each format, which every later release must open whole."""

import io
import json
import sqlite3
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy

from calibserve.calibrators import Calibration, fit, read_validation
from calibserve.models.loading.model import load_model
from calibserve.service.calibration.store import Store
from calibserve.service.database import IN_MEMORY, Database
from calibserve.service.errors import StoreError
from calibserve.service.schema import create_tables
from support import ROOT, eventually, program
from support.data import npy, synthetic, validation_file
from support.server import refused

STORED = ROOT / "tests" / "stored" / "format-1"


def opened(url):
    create_tables(database := Database(url))
    return Store(database, "model")


def test_a_start_up_file_that_has_been_active_before_undoes_nothing():
    store = opened(IN_MEMORY)
    old, new, refit = (fit(*synthetic(100, seed=seed), "ts") for seed in range(3))
    store.start_with(old, "a replica's file")
    store.start_with(new, "another replica's file")
    store.add(refit, "refit", True)
    for again in (old, new, Calibration.parse(old.as_format_1().encode())):
        store.start_with(again, "a restart")
    assert (store.active_number(), len(store.history().versions)) == (3, 3)


def test_an_unreadable_version_is_not_an_outage_and_a_refit_repairs_it(serve, tmp_path):
    first = serve("--model", "none")
    first.refit(validation_file(), method="ts")
    with sqlite3.connect(tmp_path / "calibserve.db") as connection:
        connection.execute("UPDATE calibserve_whole_versions SET calibration = '{'")
    second = serve("--model", "none")
    assert (second.version(), second.metric("store_up"), second.metric("active_version_usable")) == (None, 1, 0)
    refused(second.admin("POST", "calibrations/1/activate"), 409, "cannot be read")
    assert second.refit(validation_file(), method="ts").json()["activated"]
    assert (second.version(), second.metric("active_version_usable")) == (2, 1)


def test_frozen_database_processes_count_as_an_outage_until_they_thaw(serve, postgres):
    server = serve("--model", "none", "--store", postgres.url, constants={"service.database._STATEMENT_SECONDS": 2})
    with postgres.frozen():
        refused(server.admin("GET", "calibrations"), 503, "store")
        eventually(lambda: server.metric("store_up") == 0)
    eventually(lambda: server.metric("store_up") == 1)
    assert server.refit(validation_file(), method="ts").json()["activated"]


def test_a_transaction_pooler_may_stand_in_front(postgres, tmp_path):
    with postgres.pooled(tmp_path) as url:
        stores = [opened(url) for _ in range(3)]
        stores[0].add(fit(*synthetic(100), "ts"), "refit", True)
        assert [store.active_number() for store in stores * 12] == [1] * 36


def test_replicas_of_the_first_release_go_on_through_refits_and_rollbacks(serve, first_release):
    def old_replica():
        return serve("--model", "none", command=[sys.executable, "-m", "calibserve.service"], env=first_release)

    old = old_replica()
    assert old.get("/v2").json()["version"] == "0.1.0"
    old.refit(validation_file(t=0.5))
    new, logits = serve("--model", "none"), npy(synthetic(3)[0])
    assert new.post("/v1/recalibrate", content=logits).json()["predictions"][0]["decision"] is None
    assert new.refit(validation_file()).json()["activated"]
    eventually(lambda: old.version() == 2)
    for _ in range(2):
        new.admin("POST", "rollback")
    eventually(lambda: old.post("/v1/recalibrate", content=logits).json()["calibration"]["method"] == "none")
    assert (old.metric("store_up"), old.get("/healthz").status_code) == (1, 200)
    new.admin("POST", "calibrations/2/activate")
    assert old_replica().version() == 2


@pytest.fixture
def first_release(tmp_path):
    """The environment in which `calibserve` is the release that wrote format 1."""
    archive = subprocess.run([program("git"), "archive", "449bff9"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the project has no git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release/calibserve", filter="data")
    return {"PYTHONPATH": str(tmp_path / "release")}


def test_a_version_is_not_activated_over_one_that_it_was_not_compared_with():
    store, calibration = opened(IN_MEMORY), fit(*synthetic(100), "ts")
    assert store.add(calibration, "first", True, over=None)[1]
    version, activated = store.add(calibration, "second", True, over=None)
    assert (version.number, activated, store.active_number()) == (2, False, 1)
    assert "during the refit" in version.reason


def test_writers_on_many_connections_take_turns(store_url):
    calibration = fit(*synthetic(100), "ts")

    def write(_):
        store = opened(store_url)
        store.seed(calibration, "shipped")
        number, history = store.add(calibration, "refit", True)[0].number, store.history()
        assert history.versions[0].active  # Both of its lists are from one moment.
        return number

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(write, range(16))) == list(range(2, 18))


def test_a_newer_or_foreign_store_is_left_alone(tmp_path):
    opened(f"sqlite:///{tmp_path}/a.db")
    with sqlite3.connect(tmp_path / "a.db") as connection:
        connection.execute("UPDATE calibserve_meta SET format = 99")
    (tmp_path / "notes.txt").write_text("not a database, and long enough to show it" * 9)
    for url, cause in [
        (f"sqlite:///{tmp_path}/a.db", "upgrade"),
        (f"sqlite:///{tmp_path}/notes.txt", "not a database"),
        ("a.db", "sqlite:///FILE"),
    ]:
        with pytest.raises(StoreError, match=cause):
            opened(url)


def test_a_format_1_store_serves_what_it_served(store_url, serve):
    url = store_url
    dump = (STORED / "store.sql").read_text()
    if url.startswith("postgresql"):  # Its one difference: a sequence gives the ids that SQLite's row ids give.
        dump = dump.replace("id INTEGER", "id SERIAL") + "SELECT setval('calibserve_activations_id_seq', 5);\n"
    with sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:")).begin() as connection:
        for statement in dump.split(";\n")[:-1]:
            connection.exec_driver_sql(statement)
    server = serve("--model", STORED / "model", "--store", url, "--precision", "float32")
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


def test_format_2_opens_and_serves_what_it_served(serve, tmp_path):
    """Its model and its image are those of format 1."""
    stored = STORED.with_name("format-2")
    with sqlite3.connect(tmp_path / "calibserve.db") as connection:
        connection.executescript((stored / "store.sql").read_text())
        connection.execute("UPDATE calibserve_audit_answers SET labelled = ?", [time.time()])  # Or it would expire.
    server = serve("--model", STORED / "model", "--precision", "float32", "--passes", 4)
    expected = json.loads((stored / "answer.json").read_text())
    (answer,) = server.predict((STORED / "image.png").read_bytes(), max_error=0.4)["predictions"]
    assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert answer["ood"] == pytest.approx(expected["ood"], abs=0.01)
    assert (answer["decision"], len(answer["prediction_set"])) == (
        expected["decision"],
        len(expected["prediction_set"]),
    )
    assert server.get("/v1/monitor").json()["audit"]["accuracy"] == 1

    data, calibration = read_validation(stored / "logits.npz"), Calibration.load(stored / "calibration.json")
    assert (data.digest(), data.dropout_digest) == (calibration.data_digest, calibration.dropout_digest)
    assert server.refit((stored / "logits.npz").read_bytes()).json()["novelty"] == "features"
