import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from support.data import encoded, picture, validation_file
from support.server import TOKEN, refused

IMAGES = [encoded(picture(seed)) for seed in range(3)]
PIXELS = np.stack([np.asarray(picture(seed)) for seed in range(3)])


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def tensor(kind, binary=True):
    if kind == "UINT8":
        return triton.InferInput("pixels", PIXELS.shape, kind).set_data_from_numpy(PIXELS, binary)
    items = np.array(IMAGES if binary else [base64.b64encode(image) for image in IMAGES], object)
    return triton.InferInput("image", [3], kind).set_data_from_numpy(items, binary)


def test_health_and_metadata(client, server):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("tiny", "1")) == (True,) * 3
    assert not client.is_model_ready("other")
    assert client.get_server_metadata() == server.get("/v2/").json()
    assert server.get("/v2/health/ready").json() == {"live": True, "ready": True}
    described = [(each["name"], each["datatype"]) for each in client.get_model_metadata("tiny")["outputs"]]
    assert [
        (each["name"], each["datatype"]) for each in client.infer("tiny", [tensor("BYTES")]).get_response()["outputs"]
    ] == described


@pytest.mark.parametrize("kind", ["BYTES", "UINT8"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_gets_the_same_answers(client, server, kind, binary, compression):
    result = client.infer(
        "tiny",
        [tensor(kind, binary)],
        request_id="r1",
        parameters={"approach": 1, "max_error": "0.3"},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    expected = [server.predict(image, approach=1, max_error=0.3)["predictions"][0] for image in IMAGES]
    assert result.get_response()["id"] == "r1"
    assert [label.decode() for label in result.as_numpy("label")] == [each["label"] for each in expected]
    assert result.as_numpy("ood_flagged").tolist() == [each["ood"]["flagged"] for each in expected]
    assert [each.decode() for each in result.as_numpy("decision")] == [each["decision"] for each in expected]
    assert [set(np.flatnonzero(row)) for row in result.as_numpy("prediction_set")] == [
        {one["class_index"] for one in each["prediction_set"]} for each in expected
    ]
    assert result.as_numpy("novelty_percentile").tolist() == [each["ood"]["novelty_percentile"] for each in expected]
    for name in ("probabilities", "class_index", "confidence", "entropy", "variation_ratio", "mutual_information"):
        assert result.as_numpy(name) == pytest.approx(np.array([each[name] for each in expected]), abs=1e-5)


def test_tritons_configuration_and_raw_binary_request(client, server):
    configuration = client.get_model_config("tiny")
    assert [(each["data_type"], each["dims"]) for each in configuration["input"]] == [("TYPE_STRING", [-1])]
    assert (configuration["output"][0]["name"], configuration["output"][0]["dims"]) == ("probabilities", [-1, 5])
    reply = server.post("/v2/models/tiny/infer", content=IMAGES[0], headers={"Inference-Header-Content-Length": "0"})
    length = int(reply.headers["Inference-Header-Content-Length"])
    result = client.parse_response_body(reply.content, header_length=length)
    assert result.as_numpy("probabilities").tolist() == [server.probabilities(IMAGES[0])]


def test_outputs_are_chosen_one_by_one(client):
    wanted = [triton.InferRequestedOutput("entropy", binary_data=False), triton.InferRequestedOutput("label")]
    outputs = client.infer("tiny", [tensor("BYTES")], outputs=wanted).get_response()["outputs"]
    assert [(each["name"], "data" in each) for each in outputs] == [("entropy", True), ("label", False)]


def test_errors_reach_the_client_in_our_words(client):
    for model, outputs, cause in [
        ("other", None, "'tiny'"),
        ("tiny", [triton.InferRequestedOutput("probabilities", class_count=3)], "classification"),
        ("tiny", [triton.InferRequestedOutput("logits")], "no output 'logits'"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            client.infer(model, [tensor("BYTES")], outputs=outputs)


def test_nested_data_and_extra_keys_pass_and_wrong_tensors_do_not(server):
    def infer(**changes):
        given = {
            "name": "x",
            "shape": PIXELS.shape,
            "datatype": "UINT8",
            "data": PIXELS.tolist(),
            "parameters": None,
        } | changes
        return server.post("/v2/models/tiny/versions/1/infer", json={"model_name": "tiny", "inputs": [given]})

    assert infer().json()["model_name"] == "tiny"
    refused(infer(datatype="FP32"), 400, "normalises images itself", "UINT8")
    refused(infer(shape=[1, 32, 32, 3]), 400, "elements")
    refused(infer(data=[256] * PIXELS.size), 400, "0 to 255")
    refused(infer(parameters={"binary_data_size": 9}), 400, "binary_data_size")


def test_mutated_binary_requests_never_get_a_500(server, mutations):
    body, length = triton.InferenceServerClient.generate_request_body([tensor("BYTES")])
    for mutated in mutations(body):
        response = server.post(
            "/v2/models/tiny/infer", content=mutated, headers={"Inference-Header-Content-Length": str(length)}
        )
        assert response.status_code < 500, mutated


def test_the_openapi_document_describes_every_answer(serve, tiny_model, tmp_path):
    server = serve("--model", tiny_model)
    server.refit(validation_file())
    assert "HTTPValidationError" not in json.dumps(server.get("/openapi.json").json())  # FastAPI's shape, not ours.
    assert server.get("/docs").status_code == 200
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "tiny"\n')
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    options = [
        "-H",
        f"Authorization: Bearer {TOKEN}",
        "--seed",
        "0",
        "--max-examples",
        "20",
        "--phases",
        "coverage,fuzzing",
    ]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
