import base64
import gzip
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from calibserve.models.images.decoding import FORMATS
from support.data import CLASSES, encoded, npy, picture, synthetic, validation_file
from support.server import refused

PNG = encoded(picture())
BASE64 = base64.b64encode(PNG).decode()


def test_an_answers_parts_agree(server):
    answer = server.predict(PNG, top_k=3, approach=2)
    (one,) = answer["predictions"]
    p = np.array(one["probabilities"])
    assert (answer["model"], answer["passes"]) == ("tiny", 32)
    assert answer["calibration"] == {"version": 1, "method": "auto", "approach": 2}
    assert one["top"] == [{"label": CLASSES[k], "class_index": k, "probability": p[k]} for k in np.argsort(-p)[:3]]
    assert (one["label"], one["confidence"]) == (CLASSES[one["class_index"]], p.max())
    assert (p.sum(), one["entropy"], one["variation_ratio"]) == pytest.approx((1, -(p * np.log(p)).sum(), 1 - p.max()))
    assert 0 < one["mutual_information"] < math.log(5)
    assert one["ood"]["flagged"] == (one["ood"]["novelty_percentile"] > 0.95)
    raw = server.predict(PNG, calibrated=False, top_k=99)
    assert (raw["calibration"]["method"], raw["predictions"][0]["ood"], len(raw["predictions"][0]["top"])) == (
        "none",
        None,
        5,
    )


def test_a_request_chooses_its_own_error_and_coverage(server):
    logits, labels = synthetic(2000, seed=1)
    before = server.metric("decisions_total", decision="accept"), server.metric("prediction_set_size_sum")
    accepted, sizes = [], []
    for query, max_error, coverage in (({}, 0.05, 0.9), ({"max_error": 0.2, "coverage": 0.97}, 0.2, 0.97)):
        answers = server.post("/v1/recalibrate", content=npy(logits), params=query).json()["predictions"]
        pairs = list(zip(answers, labels, strict=True))
        errors = [each["class_index"] != label for each, label in pairs if each["decision"] == "accept"]
        covered = [label in [one["class_index"] for one in each["prediction_set"]] for each, label in pairs]
        assert sum(errors) <= max_error * len(errors)
        assert np.mean(covered) == pytest.approx(coverage, abs=0.03)
        assert all(each["decision"] == "review" for each in answers if each["ood"]["flagged"])
        accepted.append(len(errors))
        sizes.append(sum(len(each["prediction_set"]) for each in answers))
    assert (accepted[0] < accepted[1], sizes[0] < sizes[1]) == (True, True)
    after = server.metric("decisions_total", decision="accept"), server.metric("prediction_set_size_sum")
    assert np.subtract(after, before).tolist() == [sum(accepted), sum(sizes)]


FORMS = {
    "curl's default type": {"content": PNG, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
    "the wrong image type": {"content": PNG, "headers": {"Content-Type": "image/jpeg"}},
    "multipart": {"files": {"anything": ("a.png", PNG)}},
    "json": {"json": {"images": [BASE64]}},
    "json with a mark and no type": {"content": json.dumps({"images": [BASE64]}, indent=2).encode("utf-8-sig")},
    "data url": {"json": {"images": [f"data:image/png;base64,{BASE64}"]}},
    "line breaks": {"json": {"images": [base64.encodebytes(PNG).decode().replace("\n", "\r\n")]}},
    "no padding": {"json": {"images": [base64.urlsafe_b64encode(PNG).decode().rstrip("=")]}},
    "npy": {"content": npy(np.asarray(picture())[None])},
    "gzip": {"content": gzip.compress(PNG), "headers": {"Content-Encoding": "gzip"}},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gets_one_answer(server, form):
    assert server.post("/v1/predict", **FORMS[form]).json() == server.predict(PNG)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_read(server, kind):
    assert server.probabilities(encoded(picture(), kind)) == pytest.approx(server.probabilities(PNG), abs=0.03)


def test_awkward_images_get_the_plain_ones_answer(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = picture().convert("L")
    pairs = [
        (encoded(picture().rotate(90), exif=exif), picture()),
        (encoded(picture().convert("CMYK"), "TIFF"), picture()),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        (
            encoded(Image.merge("RGBA", [*picture().split(), Image.new("L", (32, 32))])),
            Image.new("RGB", (9, 9), "white"),
        ),
    ]
    for awkward, plain in pairs:
        assert server.probabilities(awkward) == server.probabilities(encoded(plain))


def test_an_answer_is_the_same_alone_in_a_batch_among_others_and_on_another_replica(server, serve, tiny_model):
    images = [encoded(picture(seed)) for seed in range(60)]
    alone = {
        approach: np.array([server.probabilities(image, approach=approach) for image in images]) for approach in (1, 3)
    }
    replica = serve("--model", tiny_model, "--threads", 1, "--store", f"sqlite:///{server.folder}/calibserve.db")
    together = replica.post("/v1/predict", files=[("files", image) for image in images]).json()["predictions"]
    assert np.array([each["probabilities"] for each in together]) == pytest.approx(alone[3], abs=1e-5)
    with ThreadPoolExecutor(16) as pool:
        mixed = list(pool.map(lambda i: server.probabilities(images[i], approach=1 + 2 * (i % 2)), range(60)))
    assert np.array(mixed) == pytest.approx(np.array([alone[1 + 2 * (i % 2)][i] for i in range(60)]), abs=1e-5)


def test_a_fifty_megapixel_photo_passes(server):
    photo = encoded(picture(size=(64, 48)).resize((8160, 6144)), "JPEG")
    assert server.probabilities(photo) == pytest.approx(server.probabilities(encoded(picture(size=(64, 48)))), abs=0.03)


BAD = {
    "empty": ({"content": b""}, 422, "empty"),
    "text": ({"content": b"hello"}, 415, "JPEG, PNG, WebP, BMP, TIFF, GIF and AVIF"),
    "truncated": (
        {"files": [("f", PNG), ("f", ("cut.png", PNG[:200]))]},
        422,
        "image 1 ('cut.png'): the image is truncated",
    ),
    "an empty part": ({"files": [("f", ("none.png", b""))]}, 422, "empty"),
    "jpeg as json": (
        {"content": encoded(picture(), "JPEG"), "headers": {"Content-Type": "application/json"}},
        400,
        "says JSON",
    ),
    "broken json": ({"content": b'{"images": ['}, 422, "JSON"),
    "nan": ({"content": f'{{"images": ["{BASE64}", NaN]}}'}, 422, "image 1"),
    "deep json": ({"content": b'{"images":' + b"[" * 100_000}, 422, "recursion limit"),
    "wide json": ({"content": b'{"images":[' + b"0," * 3_000_000}, 413, "values"),
    "another key": ({"json": {"image": BASE64}}, 422, "images"),
    "no images": ({"json": {"images": []}}, 422, "no image"),
    "a url": ({"json": {"images": ["https://example.invalid/a.png"]}}, 422, "no URL or path is fetched"),
    "too many": ({"json": {"images": [""] * 257}}, 413, "256"),
    "too many parts": ({"files": [("f", b"")] * 257}, 413, "256"),
    "cut multipart": (
        {"content": b"--b\r\n\r\nabc", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
        400,
        "multipart",
    ),
    "float pixels": ({"content": npy(np.zeros((1, 8, 8, 3)))}, 422, "uint8"),
    "channels first": ({"content": npy(np.zeros((1, 3, 8, 8), np.uint8))}, 422, "[N, H, W, 3]"),
    "144 megapixels": ({"content": encoded(Image.new("1", (12_000, 12_000)))}, 413, "80 megapixels"),
    "many huge ones": ({"files": [("f", encoded(Image.new("1", (8000, 8000))))] * 40}, 413, "pixels"),
    "approach": ({"content": PNG, "params": {"approach": 4}}, 422, "approach"),
    "an unknown option": ({"content": PNG, "params": {"model": "x"}}, 422, "model"),
    "an impossible error": ({"content": PNG, "params": {"max_error": 5}}, 422, "max_error"),
    "brotli": ({"content": PNG, "headers": {"Content-Encoding": "br"}}, 415, "gzip"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_input_names_its_cause(server, kind):
    options, status, cause = BAD[kind]
    refused(server.post("/v1/predict", **options), status, cause)


def test_mutated_bodies_never_get_a_500(server, mutations):
    multipart = server.client.build_request("POST", "/", files=[("a", PNG), ("b", PNG)])
    logits = synthetic(4)[0]
    for path, body, headers in [
        ("/v1/predict", multipart.read(), {"Content-Type": multipart.headers["Content-Type"]}),
        ("/v1/predict", FORMS["npy"]["content"], {}),
        ("/v1/recalibrate", npy(logits), {}),
        ("/v1/recalibrate", json.dumps({"logits": logits.tolist()}).encode(), {}),
    ]:
        for mutated in mutations(body):
            response = server.post(path, content=mutated, headers=headers)
            assert response.status_code < 500, mutated
            assert response.status_code > 200 or b"null" not in response.content.replace(b'"audit_id":null', b"")


def test_the_byte_limit_holds_before_reading_when_chunked_and_when_unpacked(serve, tiny_model):
    small = serve("--model", tiny_model, env={"CALIBSERVE_MAX_BODY_BYTES": "10000"})
    with socket.create_connection(("127.0.0.1", small.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: 10001\r\n\r\n")
        assert b" 413 " in connection.recv(100)
    refused(small.post("/v1/predict", content=iter([bytes(4000)] * 3)), 413, "10,000")
    refused(small.post("/v1/predict", content=gzip.compress(bytes(10**6)), headers={"Content-Encoding": "gzip"}), 413)
    assert small.predict(iter([PNG[:100], PNG[100:]]))["calibration"] == {
        "version": None,
        "method": "none",
        "approach": 3,
    }


def test_the_command_line_and_recalibrate_give_the_servers_answer(server, tiny_model, cli, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.png").write_bytes(PNG)
    expected = server.probabilities(PNG, approach=1)
    options = ["--model", tiny_model, "--device", "cpu"]
    printed = cli(
        "predict",
        "images/a.png",
        "--json",
        "--approach",
        1,
        "--store",
        f"sqlite:///{server.folder}/calibserve.db",
        *options,
    )
    assert json.loads(printed)["predictions"][0]["probabilities"] == pytest.approx(expected, abs=1e-5)
    assert "no labels" in cli("collect", "images", "-o", "v.npz", *options)
    logits = np.load("v.npz")["logits"]
    for body in ({"content": npy(logits)}, {"json": {"logits": logits.tolist()}}):
        answer = server.post("/v1/recalibrate?approach=1", **body).json()
        assert answer["predictions"][0]["probabilities"] == pytest.approx(expected, abs=1e-5)
    assert "no fit" in cli("predict", "images", *options)
    assert not (tmp_path / "calibserve.db").exists()


@pytest.mark.parametrize(
    ("logits", "cause"),
    [
        ([[1, 2, 3, 4, 5]], "--no-dropout"),
        ([[[1, 2, 3]] * 2], "3 classes"),
        ([[[1, 2, 3, 4, 5]] * 2, [[1, 2, 3, 4, math.nan]] * 2], "row 1"),
        ([[[1, 2, 3, 4, 1e300]] * 2], "row 0"),
        ([[[1, 2, 3, 4, None]] * 2], "numbers"),
        ([[[0.2] * 5] * 2], "probabilities"),
        ([[1], [1, 2]], "regular"),
        ([], "rows"),
    ],
)
def test_bad_logits_name_their_cause(server, logits, cause):
    refused(server.post("/v1/recalibrate?approach=1", content=json.dumps({"logits": logits})), 422, cause)


def test_with_no_model_logits_are_recalibrated_and_images_refused(serve):
    bare = serve("--model", "none")
    (one,) = bare.post("/v1/recalibrate", json={"logits": [[0, 2000]]}).json()["predictions"]
    assert (one["label"], one["entropy"]) == ("1", 0)
    assert one["ood"] is one["decision"] is one["prediction_set"] is None
    refused(bare.post("/v1/predict", content=PNG), 409, "/v1/recalibrate")
    refused(bare.post("/v1/recalibrate", content=npy(np.full((100_000, 2), 2))), 413, "rows")
    bare.refit(validation_file(passes=1))
    assert bare.post("/v1/recalibrate", json={"logits": [[1, 2, 3, 4, 9]]}).json()["calibration"]["version"] == 1
    refused(bare.post("/v1/recalibrate", json={"logits": [[[1, 2, 3, 4, 9]] * 2]}), 422, "calibserve collect")


def test_the_model_is_described(server):
    model = server.get("/v1/model").json()
    assert (model["labels"], model["input_size"], model["passes"], model["device"]) == (list(CLASSES), 16, 32, "cpu")
    assert model["dropout_sites"] == [{"module": "3", "kind": "element", "rate": 0.3}]
    parameters = model["calibration"]["parameters"]["3"]
    assert (parameters["divisor"], parameters["homogenizing"]) == (1 / parameters["t"], True)


def test_unknown_routes_answer_in_json_under_one_label(server):
    before = server.metric("requests_total", route="other")
    refused(server.get("/nothing/here"), 404, "/docs")
    refused(server.get("/v1/predict"), 405)
    assert server.metric("requests_total", route="other") > before
    assert "nothing" not in server.get("/metrics").text


def test_metrics_count_what_was_answered(server):
    names = [
        "entropy_nats_sum",
        "variation_ratio_sum",
        "mutual_information_nats_sum",
        "entropy_percentile_sum",
        "predictions_total",
    ]
    before = [server.metric(name, approach="2") for name in names]
    (one,) = server.predict(PNG, approach=2)["predictions"]
    added = [one["entropy"], one["variation_ratio"], one["mutual_information"], one["ood"]["entropy_percentile"], 1]
    assert [server.metric(name, approach="2") for name in names] == pytest.approx(np.add(before, added))
    assert (server.metric("calibration_version"), server.metric("store_up")) == (1, 1)
    assert 0 < server.metric("calibration_held_out_ece", approach="3") < 0.1


def test_a_large_stack_of_logits_gets_each_rows_own_answer(server):
    logits = np.random.default_rng(0).normal(size=(300, 2000, len(CLASSES))).astype(np.float32)
    together, alone = (server.post("/v1/recalibrate", content=npy(each)).json() for each in (logits, logits[-1:]))
    assert together["predictions"][-1]["probabilities"] == pytest.approx(alone["predictions"][0]["probabilities"])
