"""Clients that stall, proxies in front, and requests in forms that real clients send."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest

from support import eventually, program
from support.data import encoded, npy, picture
from support.server import TOKEN, Server, refused

PNG = encoded(picture())
LOGITS = npy(np.random.default_rng(0).normal(size=(20_000, 100)).astype(np.float16))  # Its answer is about 60 MB.


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    flags = ["--root-path", "/vision", "--cors-origins", "https://a.example, https://b.example/"]
    flags += ["--model", "none", "--keep-alive-seconds", 1, "--max-body-bytes", 2**25]
    constants = {"service.http.connection.PATIENCE_SECONDS": 2}
    with Server(tmp_path_factory.mktemp("impatient"), *flags, constants=constants) as server:
        yield server


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(sent)
    return connection


def head(path, length, *headers):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length}", *headers, "\r\n"]).encode()


def received(connection):
    """Everything until the server closes the connection."""
    data = bytearray()
    try:
        while piece := connection.recv(2**20):
            data += piece
    except ConnectionResetError:
        pass
    return bytes(data)


def test_silent_and_trickling_clients_are_cut_off_and_free_what_they_held(impatient):
    with ExitStack() as stack:
        silent, half_a_head, idle, *trickling = (
            stack.enter_context(connect(impatient, sent))
            for sent in (
                b"",
                b"GET /healthz HTTP/1.1\r\nHo",
                b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n",
                head("/v1/recalibrate", 2**25) + bytes(2**20),
                head("/admin/refit", 2**25, f"Authorization: Bearer {TOKEN}") + bytes(2**20),
            )
        )
        eventually(lambda: impatient.admin("GET", "refit").json()["running"])
        for _ in range(5):
            time.sleep(0.25)
            for connection in trickling:
                connection.sendall(b"0")
        assert [received(each)[:12] for each in trickling] == [b"HTTP/1.1 408"] * 2
        assert (received(silent), received(half_a_head), received(idle)[:12]) == (b"", b"", b"HTTP/1.1 200")
    refused(impatient.refit(b""), 422, "empty")


def test_unread_answers_count_against_memory_until_their_callers_are_cut_off(impatient):
    with ExitStack() as stack:
        deaf = [stack.enter_context(connect(impatient, head("/v1/recalibrate", len(LOGITS)) + LOGITS))]
        assert deaf[0].recv(12) == b"HTTP/1.1 200"
        refused(impatient.post("/v1/recalibrate", content=LOGITS), 503, "overloaded")
        assert impatient.post("/v1/recalibrate", json={"logits": [[1, 2]]}).status_code == 200
        eventually(lambda: impatient.post("/v1/recalibrate", content=LOGITS).status_code == 200)
        assert len(received(deaf[0])) < 30 * 10**6


def test_a_row_of_too_many_logits_is_refused(impatient):
    refused(impatient.post("/v1/recalibrate", content=npy(np.full((1, 90_000, 100), 2, np.int8))), 413, "passes")


def test_a_prefix_works_whether_or_not_the_proxy_strips_it(impatient):
    for prefix in ("", "/vision"):
        assert "'/vision/openapi.json'" in impatient.get(f"{prefix}/docs").text
        assert impatient.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/vision"}]
        assert impatient.get(f"{prefix}/v1/model/?a=1").headers["location"] == "/vision/v1/model?a=1"
    assert impatient.get("/vision").headers["location"] == "/vision/"


def test_only_the_named_origins_may_call_from_a_browser(impatient, server):
    def allowed(by, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return by.client.options("/v1/predict", headers=asked).headers.get("access-control-allow-origin")

    assert allowed(impatient, "https://b.example") == "https://b.example"
    assert allowed(impatient, "https://c.example") is allowed(server, "https://b.example") is None


@pytest.mark.parametrize("framing", [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]])
def test_an_offer_to_upgrade_to_http_2_keeps_its_body_and_its_connection(server, framing, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    command = [program("curl"), "-sS", "--noproxy", "*", "--http2", "-w", "\n%{num_connects}\n", *framing]
    command += ["--data-binary", "@a.png", *[f"{server.url}/v1/predict"] * 2]
    first, connects, second, reconnects = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert json.loads(first) == json.loads(second) == server.predict(PNG)
    assert (connects, reconnects) == ("1", "0")
