"""Overload, abandonment, shutdown, death, logs and a soak, against real processes."""

import json
import signal
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from random import Random

import numpy as np
import psutil
import pytest

from calibserve.service.http.server import _claimed_port
from support import eventually
from support.data import encoded, npy, picture, validation_file, write_model
from support.server import COMMAND, refused

PNG = encoded(picture())

# Takes 20 ms an image, gives NaN for a black one, and fails for good once a file named `broken` exists.
SLOW = """
    import os, time
    from torch import nn

    class Slow(nn.Sequential):
        def forward(self, x):
            time.sleep(0.02)
            assert not os.path.exists("broken")
            return super().forward(x) * (float("nan") if x.max() == -2 else 1)

    def build():
        return Slow(nn.Flatten(), nn.Dropout(0.3), nn.Linear(768, 5))
"""


@pytest.fixture
def slow(serve, tmp_path):
    return lambda *flags: serve("--model", write_model(tmp_path / "slow", SLOW), *flags)


def many(count):
    return npy(np.stack([np.asarray(picture())] * count))


def abandon(server, body):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
    return connection


def test_overload_is_refused_while_small_requests_and_probes_pass_and_abandoned_work_is_dropped(slow):
    server = slow("--queue-seconds", 1)
    with abandon(server, many(256)):
        eventually(lambda: server.metric("queue_depth_images") > 0)
        response = server.post("/v1/predict", content=many(256))
        refused(response, 503, "overloaded")
        assert response.headers["Retry-After"] == "1"
        assert server.predict(PNG)["predictions"]
        assert server.get("/readyz").status_code == 200
        assert server.metric("queue_depth_images") > 100
    eventually(lambda: server.metric("requests_total", status="499") == 1)
    assert server.metric("queue_depth_images") == 0
    assert server.metric("batch_size_images_sum") < 200


def test_an_image_that_gives_nan_fails_alone_and_a_dead_device_ends_the_process(slow, tmp_path):
    server = slow()
    assert server.get("/v1/model").json()["engine"] == "plain"
    with ThreadPoolExecutor() as pool:
        black = npy(np.zeros((1, 16, 16, 3), np.uint8))
        answers = list(pool.map(lambda body: server.post("/v1/predict", content=body), [PNG, black, PNG, PNG]))
    assert [answer.status_code for answer in answers] == [200, 500, 200, 200]
    (tmp_path / "broken").touch()
    refused(server.post("/v1/predict", content=PNG), 503, "restart")
    assert server.process.wait(20) == 1


def test_a_large_request_is_answered_beside_a_stream_of_small_ones(slow):
    server = slow("--queue-seconds", 3)
    with ThreadPoolExecutor(17) as pool:
        large = pool.submit(server.predict, many(40))

        def keep_asking(_):
            return sum(1 for _ in takewhile(lambda _: not large.done() and server.predict(PNG), range(100)))

        answered = sum(pool.map(keep_asking, range(16)))
    assert len(large.result()["predictions"]) == 40
    assert 16 <= answered < 16 * 6  # Small ones passed it, but only for a while.


def test_a_small_image_does_not_wait_for_large_ones_to_be_decoded(server):
    large = encoded(picture(size=(2500, 2000)), "WEBP", method=0)
    with ThreadPoolExecutor(24) as pool:
        others = [pool.submit(server.post, "/v1/predict", content=large) for _ in range(24)]
        eventually(lambda: any(each.done() for each in others))
        server.predict(encoded(picture(size=(400, 300)), "JPEG"))
        assert sum(each.done() for each in others) < 16
    assert {each.result().status_code for each in others} <= {200, 503}


def test_a_port_is_held_while_the_model_loads():
    with _claimed_port("127.0.0.1", 0) as listener:
        command = [COMMAND, "serve", "--model", "nowhere", "--port", str(listener.getsockname()[1])]
        assert "cannot listen" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_sigterm_turns_readiness_off_finishes_accepted_work_and_leaves_no_process(slow):
    server = slow("--drain-delay", 1)
    assert not psutil.Process(server.process.pid).children()
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(server.predict, many(100))
        eventually(lambda: server.metric("queue_depth_images") > 0)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.get("/readyz").status_code == 503)
        assert server.predict(PNG)["predictions"]
        assert len(accepted.result()["predictions"]) == 100
    assert server.process.wait(20) == 0


def test_work_that_outlasts_the_drain_is_told_to_retry(slow):
    server = slow("--drain-seconds", 1)
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(server.post, "/v1/predict", content=many(256))
        eventually(lambda: server.metric("queue_depth_images") > 0)
        server.process.terminate()
        refused(accepted.result(), 503, "retry")
    assert server.process.wait(20) == 0


def test_logs_are_json_lines_with_the_requests_id(server):
    assert server.post("/v1/predict", content=PNG, headers={"X-Request-ID": "abc-1"}).headers["X-Request-ID"] == "abc-1"
    made = server.get("/%0Aforged", headers={"X-Request-ID": 'a"b'}).headers["X-Request-ID"]
    eventually(lambda: made in server.log)
    lines = {line.get("request_id"): line for line in map(json.loads, server.log.splitlines())}
    assert (lines["abc-1"]["route"], lines["abc-1"]["status"], lines[made]["status"]) == ("/v1/predict", 200, 404)


def test_nothing_connects_out_or_writes_to_the_home_folder(serve, tiny_model, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    server = serve(
        "--model", tiny_model, env={"HOME": str(home), "XDG_CACHE_HOME": str(home), "CI": ""}, command=[COMMAND]
    )
    server.predict(PNG)
    assert {each.laddr.port for each in psutil.Process(server.process.pid).net_connections()} == {server.port}
    assert not list(home.iterdir())  # OpenVINO's telemetry would leave its client id here.


def test_mistakes_at_start_up_are_one_line(cli, server, monkeypatch):
    assert "--passes" in cli("serve", "--passes", 1, fails=True)
    assert "model.toml" in cli("predict", server.folder / "calibserve.db", "--model", "nowhere", fails=True)
    assert "cannot write" in cli("collect", ".", "-o", "no/such/folder.npz", fails=True)
    monkeypatch.setenv("CALIBSERVE_PORT", "tcp://calibserve:80")
    assert "CALIBSERVE_PORT" in cli("serve", fails=True)


def test_a_soak_at_three_times_capacity_gives_no_500_no_wrong_answer_and_flat_memory(serve, tmp_path):
    server = serve("--model", write_model(tmp_path / "m"), "--passes", 1024, "--queue-seconds", 0.05)
    images = [encoded(picture(seed)) for seed in range(8)]
    files = {1: validation_file(rows=500, t=0.3), 0: validation_file(rows=500, t=0.9)}
    expected = {}
    for parity, content in files.items():
        server.refit(content, activate="always")
        expected[parity] = [server.probabilities(image) for image in images]
    start = time.monotonic()
    for _ in range(10):
        server.predict(many(16))
    pause = (time.monotonic() - start) / 160 * 8 / 3  # Between requests of eight images.
    statuses, memory, random = Counter(), [], Random(0)

    def one(kind):
        if kind == "abandoned":
            return abandon(server, many(8)).close()
        response = server.post(
            "/v1/predict", files=[("f", image[: 150 if kind == "bad" else None]) for image in images]
        )
        statuses[response.status_code] += 1
        if response.status_code == 200:
            answer = response.json()
            got = np.array([each["probabilities"] for each in answer["predictions"]])
            assert got == pytest.approx(np.array(expected[answer["calibration"]["version"] % 2]), abs=1e-5)
        return None

    with ThreadPoolExecutor(64) as pool:
        for version in range(3, 13):
            refit = pool.submit(server.refit, files[version % 2], activate="always")
            running, deadline = [], time.monotonic() + 1.5
            while time.monotonic() < deadline:
                running.append(pool.submit(one, random.choices(["good", "bad", "abandoned"], [8, 1, 1])[0]))
                time.sleep(pause * 0.8)
            for each in running:
                each.result()
            assert refit.result().status_code == 201
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    assert statuses.keys() == {200, 422, 503}
    assert server.metric("requests_total", status="500") == 0
    assert memory[-1] < max(memory[:5]) + 40, memory
