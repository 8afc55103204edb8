import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

from support import eventually
from support.data import CLASSES, TINY, encoded, npy, npz, picture, synthetic, validation_file, write_model
from support.server import ADMIN, TOKEN, refused

PNG = encoded(picture())
LOGITS, LABELS = synthetic()
PROBABILITIES = torch.tensor(LOGITS).softmax(-1).numpy()


def start_upload(server, token=TOKEN):
    """A refit whose body has begun, and goes no further."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    head = f"POST /admin/refit HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: 99999999\r\n\r\n"
    connection.sendall(head.encode() + b"PK")
    return connection


def test_admin_is_off_until_a_token_is_set(serve):
    refused(serve("--model", "none", token=None).refit(validation_file()), 403, "CALIBSERVE_ADMIN_TOKEN")


def test_a_token_file(serve, tmp_path):
    (tmp_path / "secret").write_text(TOKEN + "\n")
    server = serve("--model", "none", "--admin-token-file", "secret", token=None)
    assert server.admin("GET", "calibrations").json()["versions"] == []


def test_the_token_is_checked_before_the_body_and_never_repeated(server):
    with start_upload(server, "wrong") as connection:
        assert b" 401 " in connection.recv(100)
    for path in server.get("/openapi.json").json()["paths"].items():
        if path[0].startswith("/admin"):
            for method in path[1]:
                refused(server.client.request(method, path[0].format(version=1)), 401, "Bearer")
    answers = [
        server.admin("POST", f"refit?token={TOKEN}"),
        server.get(f"/{TOKEN}"),
        server.get("/metrics"),
        server.get("/v1/model"),
    ]
    assert not any(TOKEN in text for text in [server.log, *(answer.text for answer in answers)])


HARMFUL = {
    "another class count": (validation_file(classes=7), {}, "7 classes"),
    "other weights": (npz(logits=LOGITS, labels=LABELS, fingerprint="0" * 32), {}, "other weights"),
    "a single pass": (validation_file(passes=1), {}, "calibserve collect"),
    "shuffled labels": (npz(logits=LOGITS, labels=LABELS[::-1]), {}, "chance"),
    "zeros": (npz(logits=PROBABILITIES.astype(np.float16), labels=LABELS), {}, "exact zero"),
    "few rows": (validation_file(rows=12), {}, "too few"),
    "an open order": (validation_file(passes=5), {}, "layout"),
    "nothing": (b"", {}, "empty"),
    "an image": (PNG, {}, ".npz"),
    "a misspelt option": (validation_file(), {"activte": "never"}, "activte"),
    "no such approach": (validation_file(), {"approaches": "1,4"}, "1, 2 and 3"),
}


@pytest.mark.parametrize("kind", HARMFUL)
def test_harmful_data_are_refused_and_change_nothing(server, kind):
    content, query, cause = HARMFUL[kind]
    refused(server.refit(content, **query), 422, cause)
    assert len(server.admin("GET", "calibrations").json()["versions"]) == 1
    assert not [path for path in server.uploads.rglob("*") if path.is_file()]


def test_versions_activation_and_rollback_follow_the_history_and_survive_a_restart(serve, tiny_model):
    server = serve("--model", tiny_model)
    refused(server.admin("POST", "rollback"), 409)
    first = server.refit(validation_file(t=0.5), method="ts")
    report = first.json()
    assert (first.status_code, report["version"], report["activated"], report["rows"], report["passes"]) == (
        201,
        1,
        True,
        2000,
        4,
    )
    assert report["held_out"]["3"]["rows"] == 400
    assert report["held_out"]["3"]["after"]["nll"] < report["held_out"]["3"]["before"]["nll"]
    answer = server.probabilities(PNG)

    assert not server.refit(validation_file(t=1), activate="never").json()["activated"]
    parts = {"logits": npy(LOGITS.transpose(1, 0, 2)), "labels": npy(np.array(CLASSES)[LABELS])}
    assert (
        server.admin("POST", "refit?method=spline&approaches=1,2&activate=always", files=parts).json()["version"] == 3
    )
    assert server.predict(PNG)["calibration"] == {"version": 3, "method": "spline", "approach": 2}
    refused(server.post("/v1/predict?approach=3", content=PNG), 422, "no approach 3")
    refused(server.admin("POST", "calibrations/9/activate"), 404)
    server.admin("POST", "calibrations/2/activate")

    server.kill()
    server = serve("--model", tiny_model)
    assert server.version() == 2
    assert [server.admin("POST", "rollback").json()["version"] for _ in range(2)] == [3, 1]
    refused(server.admin("POST", "rollback?if_active=3"), 409)
    assert server.probabilities(PNG) == pytest.approx(answer, abs=1e-5)
    assert server.admin("GET", "calibrations/1").json().items() <= report.items()
    assert [each["version"] for each in server.admin("GET", "calibrations").json()["activations"]] == [1, 3, 2, 3, 1]

    assert server.admin("POST", "rollback?if_active=1").json()["version"] is None
    assert server.predict(PNG)["calibration"]["method"] == "none"
    refused(server.admin("POST", "rollback"), 409)
    server.admin("POST", "calibrations/3/activate")
    assert (server.admin("POST", "rollback").json()["version"], server.version()) == (None, None)


def test_a_refit_that_takes_approaches_away_stays_inactive(serve):
    server = serve("--model", "none")
    server.refit(validation_file(), method="ts")
    report = server.refit(validation_file(), method="ts", approaches="3").json()
    assert (report["activated"], "activate" in report["reason"], server.version()) == (False, True, 1)


def test_a_name_gives_a_service_its_own_history_and_a_version_can_be_copied_to_it(serve):
    unnamed, named = serve("--model", "none"), serve("--model", "none", "--name", "birds")
    unnamed.refit(validation_file(), method="ts")
    assert named.refit(validation_file(classes=7), method="ts").json()["version"] == 1
    assert [each.admin("GET", "calibrations/1").json()["classes"] for each in (unnamed, named)] == [5, 7]
    file = unnamed.admin("GET", "calibrations/1/file").content
    assert named.admin("POST", "calibrations?activate=always", content=file).json()["classes"] == 5
    assert named.get("/v1/model").json()["model"] == "birds"


def test_other_dropout_starts_a_history_of_its_own(serve, tiny_model, tmp_path):
    first = serve("--model", tiny_model)
    first.refit(validation_file(), method="ts")
    other = serve("--model", write_model(tmp_path / "other", TINY.replace("Dropout(0.3)", "Dropout(0.5)")))
    assert other.get("/v1/model").json()["fingerprint"] == first.get("/v1/model").json()["fingerprint"]
    assert other.version() is None
    refused(
        other.admin("POST", "calibrations", content=first.admin("GET", "calibrations/1/file").content), 422, "dropout"
    )
    assert other.refit(validation_file(t=1), method="ts").json()["activated"]
    assert len(first.admin("GET", "calibrations").json()["versions"]) == first.version() == 1


def test_the_gate_keeps_a_worse_fit_inactive(serve):
    server = serve("--model", "none")
    bent = npz(logits=LOGITS + 3 * np.maximum(LOGITS - 3, 0), labels=LABELS)
    assert server.refit(bent, method="spline").json()["activated"]
    assert server.refit(bent, method="spline").json()["activated"]  # An equal one passes.
    worse = server.refit(bent, method="ts").json()
    assert (worse["version"], worse["activated"], server.version()) == (3, False, 2)
    assert worse["reason"].startswith("worse than version 2")
    assert server.refit(bent, method="ts", activate="always").json()["activated"]
    assert (server.metric("refits_total", outcome="stored"), server.metric("refits_total", outcome="activated")) == (
        1,
        3,
    )
    refused(server.refit(validation_file(classes=7)), 422, "activate=always")
    assert server.refit(validation_file(classes=7), activate="always").json()["classes"] == 7


def test_probabilities_fit_what_is_shift_invariant_unless_the_model_emits_them(serve, tiny_model, tmp_path):
    server = serve("--model", tiny_model)
    for rows in (PROBABILITIES, np.log(PROBABILITIES)):
        report = server.refit(npz(logits=rows, labels=LABELS)).json()
        assert report["approaches"] == [3]
        assert "shift invariant" in " ".join(report["notes"])
    refused(server.post("/v1/predict?approach=1", content=PNG), 422, "probabilities")

    logarithmic = serve(
        "--model", write_model(tmp_path / "log", TINY.replace("classes),", "classes), nn.LogSoftmax(1),"), seed=1)
    )
    assert logarithmic.version() is None  # It shares the store, and the other model's versions are not its own.
    assert logarithmic.refit(npz(logits=np.log(PROBABILITIES), labels=LABELS)).json()["approaches"] == [1, 2, 3]
    refused(logarithmic.refit(validation_file()), 422, "log-softmax")


def test_a_fitted_file_is_uploaded_or_given_at_start_up(serve, tiny_model, cli, tmp_path):
    (tmp_path / "v.npz").write_bytes(validation_file())
    fitted = json.loads(cli("fit", "v.npz", "-o", "c.json", "--json", "--device", "cpu"))
    server = serve("--model", tiny_model, "--calibration", "c.json")
    assert server.get("/v1/model").json()["calibration"]["parameters"] == fitted["parameters"]
    content = (tmp_path / "c.json").read_bytes()
    assert server.admin("POST", "calibrations", content=content).json()["version"] == 2
    refused(server.refit(content), 422, "/admin/calibrations")
    refused(
        server.admin("POST", "calibrations", content=content.replace(b'"fingerprint":null', b'"fingerprint":"x"')),
        422,
        "weights",
    )
    assert serve("--model", tiny_model, "--calibration", "c.json").version() == 2  # A restart undoes nothing.

    single = serve("--model", tiny_model, "--no-dropout")
    assert (single.version(), single.predict(PNG)["passes"]) == (None, 1)
    refused(single.admin("POST", "calibrations", content=content), 422, "--no-dropout")
    assert "cannot use c.json" in cli(
        "predict", "v.npz", "--model", tiny_model, "--no-dropout", "--calibration", "c.json", fails=True
    )


def test_one_refit_at_a_time_and_an_abandoned_one_frees_its_place(server):
    with start_upload(server):
        eventually(lambda: server.refit(b"").status_code == 409)
    eventually(lambda: server.refit(b"").status_code == 422)


def test_the_upload_cap(serve):
    server = serve("--model", "none", "--max-upload-bytes", 100_000)
    refused(server.refit(validation_file()), 413, "100,000")
    refused(server.refit(iter([validation_file()])), 413)
    refused(server.refit(npz(np.savez_compressed, logits=np.zeros((9000, 4, 5)), labels=LABELS)), 413, "unpacks")


def test_a_full_disk_leaves_the_old_version(serve):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2_000_000,) * 2)"
    command = [sys.executable, "-c", f"{limit}; from calibserve.service.cli.main import main; main()"]
    server = serve("--model", "none", command=command)
    refused(server.refit(validation_file(rows=40_000)), 507, "disk space")
    statuses = [server.refit(validation_file(), method="ts", activate="always").status_code for _ in range(10)]
    assert (statuses[0], statuses[-1]) == (201, 503)
    assert server.version() == serve("--model", "none").version() == statuses.count(201)


def test_kill_9_leaves_a_whole_store(serve, store_url):
    flags = ["--model", "none", "--store", store_url]
    acknowledged = [0]

    def refit_until_killed(server):
        while True:
            acknowledged.append(
                server.refit(validation_file(rows=200), method="ts", activate="always").json()["version"]
            )

    for delay in (0.3, 0.41, 0.57, 0):
        server = serve(*flags)
        history = server.admin("GET", "calibrations").json()
        assert (history["active"] or 0) - acknowledged[-1] in (0, 1)
        assert len(history["versions"]) == len(history["activations"]) == (server.version() or 0)
        acknowledged.append(history["active"] or 0)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(refit_until_killed, server)
            time.sleep(delay)
            server.kill()
        assert isinstance(running.exception(), httpx.TransportError)
        assert not [path for path in server.uploads.rglob("*") if path.is_file()]
    assert acknowledged[-1] > 3


def test_two_replicas_on_postgresql(serve, tiny_model, postgres):
    with ThreadPoolExecutor() as pool:
        a, b = pool.map(lambda _: serve("--model", tiny_model, "--store", postgres.url), range(2))
        for _ in range(3):
            reports = [each.json() for each in pool.map(lambda server: server.refit(validation_file()), (a, b))]
            active = max(report["version"] for report in reports if report["activated"])
            eventually(lambda active=active: a.version() == b.version() == active, 2)
    assert sorted(report["version"] for report in reports) == [5, 6]
    assert a.probabilities(PNG) == pytest.approx(b.probabilities(PNG), abs=1e-5)
    earlier = a.admin("POST", "rollback").json()["version"]
    eventually(lambda: b.version() == earlier, 2)

    postgres.crash()
    eventually(lambda: b.metric("store_up") == 0)
    assert b.predict(PNG)["calibration"]["version"] == earlier
    assert b.get("/readyz").status_code == 200
    for response in (b.refit(validation_file()), b.post("/admin/rollback", headers=ADMIN)):
        refused(response, 503, "store")
    a.kill()
    postgres.start()
    eventually(lambda: b.metric("store_up") == 1)
    assert b.refit(validation_file()).json()["version"] == 7
    assert serve("--model", tiny_model, "--store", postgres.url).version() == 7
    assert "hunter2" not in b.log
