"""The audit loop through real servers: draw, label, watch and refit."""

import base64
import sqlite3

import numpy as np
import pytest
from PIL import Image

from support import eventually
from support.data import CLASSES, encoded, npy, picture, synthetic, validation_file
from support.server import ADMIN, refused

FEEDBACK = {"Authorization": "Bearer labels-only"}
PNG = encoded(picture())


def recalibrated(server, logits):
    return server.post("/v1/recalibrate", content=npy(logits)).raise_for_status().json()["predictions"]


def post_labels(server, answers, labels):
    given = [{"audit_id": each["audit_id"], "label": label} for each, label in zip(answers, labels, strict=True)]
    return server.post("/v1/feedback", json={"labels": given}, headers=ADMIN).raise_for_status().json()


def audit(server):
    return server.get("/v1/monitor").json()["audit"]


def test_by_default_nothing_is_drawn_or_stored(server):
    assert server.predict(PNG)["predictions"][0]["audit_id"] is None
    assert (audit(server)["labelled"], audit(server)["accuracy"], audit(server)["ece_interval"]) == (0, None, None)
    with sqlite3.connect(server.folder / "calibserve.db") as connection:
        assert connection.execute("SELECT count(*) FROM calibserve_audit_answers").fetchone() == (0,)


def test_labels_come_by_name_or_index_in_json_or_csv_for_every_route(serve, tiny_model):
    server = serve("--model", tiny_model, "--audit-share", 1, env={"CALIBSERVE_FEEDBACK_TOKEN": "labels-only"})
    (one,), (two,) = server.predict(PNG)["predictions"], recalibrated(server, synthetic(1)[0])
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(PNG).decode()]}
    reply = server.post("/v2/models/tiny/infer", json={"inputs": [tensor], "outputs": [{"name": "audit_id"}]})
    (third_id,) = reply.json()["outputs"][0]["data"]

    def post(**request):
        return server.post("/v1/feedback", headers=FEEDBACK, **request)

    labels = [(one["audit_id"], one["label"].upper()), (two["audit_id"], two["class_index"]), ("0" * 32, 0)]
    labels += [(third_id, label) for label in ("yak", 5, -1, True, None)]
    receipt = post(json={"labels": [{"audit_id": each, "label": label} for each, label in labels]}).json()
    assert (receipt["stored"], [each["audit_id"] for each in receipt["rejected"]]) == (2, ["0" * 32, *[third_id] * 5])
    assert "expired" in receipt["rejected"][0]["error"]
    assert "'yak'" in receipt["rejected"][1]["error"]
    assert (audit(server)["labelled"], audit(server)["accuracy"]) == (2, 1)

    wrong = CLASSES[(one["class_index"] + 1) % 5]
    sheet = f"\ufeffNote;Label;Audit ID\r\nx;{wrong};{one['audit_id']}\r\ny;{one['class_index']};{third_id}\r\n"
    assert post(content=sheet.encode()).json() == post(files={"f": sheet}).json() == {"stored": 2, "rejected": []}
    assert (audit(server)["labelled"], audit(server)["accuracy"]) == (3, pytest.approx(2 / 3))
    refused(post(content=b"id,label\n1,2\n"), 422, "audit_id")
    refused(server.post("/v1/feedback", json={"labels": []}), 401)
    refused(server.get("/admin/calibrations", headers=FEEDBACK), 401)
    assert server.admin("DELETE", "audit").json() == {"deleted": 3}
    assert audit(server)["labelled"] == 0
    refused(server.refit(None, source="feedback"), 422, "--audit-share")


def test_a_fleet_shares_ids_and_figures_and_notices_biased_labels(serve, store_url):
    flags = ["--model", "none", "--store", store_url, "--audit-share", 0.5, "--max-error", 0.25]
    first, second = serve(*flags), serve(*flags)
    first.refit(validation_file(rows=4000), method="ts")
    logits, labels = synthetic(3000, seed=1)
    answers = [each | {"truth": int(label)} for each, label in zip(recalibrated(first, logits), labels, strict=True)]
    drawn = [each for each in answers if each["audit_id"]]
    assert 1400 < len({each["audit_id"] for each in drawn}) == len(drawn) < 1600
    assert first.metric("audit_draws_total", outcome="drawn") == len(drawn)

    doubtful = [each for each in drawn if each["decision"] == "review"]
    eventually(lambda: not post_labels(second, doubtful, [each["truth"] for each in doubtful])["rejected"], 2)
    assert (audit(first)["biased"], audit(first)["accuracy"], first.metric("audit_biased")) == (True, None, 1)
    report = second.refit(None, source="feedback", method="ts").json()
    assert (report["activated"], "biased" in report["reason"]) == (False, True)

    last = next(each for each in recalibrated(first, logits[:50]) if each["audit_id"])
    first.process.terminate()
    assert first.process.wait(20) == 0
    assert post_labels(second, drawn, [each["truth"] for each in drawn])["stored"] == len(drawn)
    figures = audit(second)
    expected = {
        "accuracy": [each["class_index"] == each["truth"] for each in drawn],
        "accepted_error": [each["class_index"] != each["truth"] for each in drawn if each["decision"] == "accept"],
        "coverage": [each["truth"] in [one["class_index"] for one in each["prediction_set"]] for each in drawn],
    }
    for name, outcomes in expected.items():
        assert figures[name] == second.metric("audit_figure", name=name, bound="estimate") == np.mean(outcomes)
        assert figures[f"{name}_interval"][0] < figures[name] < figures[f"{name}_interval"][1]
    assert figures["ece_interval"][0] <= figures["ece"] < 0.05
    assert (figures["labelled"], figures["biased"], figures["guarantee_broken"]) == (len(drawn), False, False)
    assert post_labels(second, [last], [0])["stored"] == 1


def test_no_id_is_given_while_the_database_is_away_and_earlier_ones_are_kept(serve, postgres):
    server, logits = serve("--model", "none", "--store", postgres.url, "--audit-share", 1), synthetic(3)[0]
    earlier = recalibrated(server, logits)
    postgres.crash()
    eventually(lambda: server.metric("store_up") == 0)
    assert [each["audit_id"] for each in recalibrated(server, logits)] == [None] * 3
    assert (server.metric("audit_draws_total", outcome="skipped"), audit(server)["labelled"]) == (3, 0)
    refused(server.post("/v1/feedback", json={"labels": []}, headers=ADMIN), 503, "store")
    postgres.start()
    eventually(lambda: recalibrated(server, logits)[0]["audit_id"])
    assert post_labels(server, earlier, [0, 1, 2])["stored"] == 3


def test_a_camera_swaps_red_and_blue_the_alarm_rings_and_a_refit_from_labels_restores_the_bound(serve, real_images):
    server = serve("--audit-share", 1, "--max-error", 0.15, "--passes", 8)
    files = sorted((real_images / "cifar100-test").glob("*/0[789]?.png"))
    order = np.random.default_rng(0).permutation(len(files))

    def show(rows, swapped):
        """Predict some images, label them all, and return the errors among those accepted."""
        errors = []
        for start in range(0, len(rows), 250):
            chosen = [files[row] for row in rows[start : start + 250]]
            pixels = np.stack([np.asarray(Image.open(file)) for file in chosen])[..., :: -1 if swapped else 1]
            answers, truth = server.predict(npy(pixels))["predictions"], [file.parent.name for file in chosen]
            assert post_labels(server, answers, truth)["stored"] == len(chosen)
            errors += [
                a["label"] != label for a, label in zip(answers, truth, strict=True) if a["decision"] == "accept"
            ]
        return errors

    show(order[:250], swapped=False)
    assert not audit(server)["guarantee_broken"]
    assert np.mean(show(order[250:2250], swapped=True)) > 0.25
    assert audit(server)["guarantee_broken"]
    assert server.metric("audit_guarantee_broken") == 1

    report = server.refit(None, source="feedback").json()
    assert (report["activated"], report["novelty"]) == (True, "features")
    assert 1900 < report["rows"] < 2050  # The labels from before the change are left out.
    errors = show(order[2250:], swapped=True)
    assert len(errors) > 30
    assert np.mean(errors) <= 0.15
    assert (audit(server)["labelled"], audit(server)["guarantee_broken"]) == (750, False)
