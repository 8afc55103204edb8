"""The bundled model's service under loads that could starve a request or exhaust memory."""

import http.client
import io
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import numpy as np
from harness import describe_machine, show
from inputs import as_request, photograph, pngs, saved
from PIL import Image
from servers import calibserve, load, peak_megabytes


def send(server, body, path="/v1/predict"):
    connection = http.client.HTTPConnection("127.0.0.1", server.base_url.port, timeout=60)
    connection.request("POST", path, body)
    return connection


def timed(server, body, path="/v1/predict"):
    start = time.perf_counter()
    response = send(server, body, path).getresponse()
    response.read()
    return response.status, time.perf_counter() - start


def summary(server, case, outcomes):
    def longest(status):
        return max((seconds for each, seconds in outcomes if each == status), default=None)

    return {
        "load": case,
        "statuses": dict(Counter(status for status, _ in outcomes)),
        "slowest answer, s": longest(200),
        "slowest 503, s": longest(503),
        "server's peak so far, MB": peak_megabytes(server),
    }


def cases(server, pool):
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(each))) for each in pngs()])
    batches = {count: saved(np.save, pixels[:count]) for count in (1, 8, 64, 256)}
    yield "256 images alone", [timed(server, batches[256])]

    crowd = pool.submit(load, server.base_url.port, [as_request(each) for each in pngs()], 64, 6)
    time.sleep(1)
    yield "256 images beside 64 single-image clients", [timed(server, batches[256])]
    yield "those clients", [(200, seconds) for seconds in crowd.result()[0]]

    sizes = Random(0).choices(list(batches), k=200)
    yield "200 requests of 1 to 256 images at once", list(pool.map(lambda size: timed(server, batches[size]), sizes))

    webp = photograph("WEBP", quality=50, method=0)
    large = [pool.submit(timed, server, webp) for _ in range(150)]
    time.sleep(2)
    yield (
        "a small JPEG behind 150 WebPs of 12 megapixels",
        [timed(server, saved(Image.fromarray(pixels[0]).save, "JPEG"))],
    )
    yield "those WebPs", [each.result() for each in large]

    logits = saved(np.save, np.random.default_rng(0).normal(size=(8000, 2, 100)).astype(np.float16))
    with ExitStack() as stack:
        deaf = [send(server, logits, "/v1/recalibrate") for _ in range(120)]
        for connection in deaf:
            stack.callback(connection.close)
        time.sleep(12)
        yield "an image beside 120 callers who do not read their answers", [timed(server, pngs()[0])]

    row = saved(np.save, np.full((1, 600_000, 100), 2, np.float16))
    yield (
        "three rows of 600,000 × 100 logits",
        list(pool.map(lambda _: timed(server, row, "/v1/recalibrate"), range(3))),
    )


if __name__ == "__main__":
    describe_machine()
    with calibserve() as server, ThreadPoolExecutor(200) as pool:
        show("With --queue-seconds 10", [summary(server, *case) for case in cases(server, pool)])
