"""Requests a second and latency over HTTP, beside LitServe with the same network, L and cores."""

import base64
import json
import sys
from pathlib import Path

import numpy as np
from harness import describe_machine, median_seconds, real_images, show
from servers import calibserve, load, running

from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

CLIENTS = (1, 8, 64)
SECONDS = 10


def measure(server, bodies):
    figures = {}
    for clients in CLIENTS:
        load(server.base_url.port, bodies, clients, 1)
        latencies, seconds = load(server.base_url.port, bodies, clients, SECONDS)
        figures[clients] = len(latencies) / seconds, *(1e3 * np.percentile(latencies, [50, 99]))
    return figures


def overhead(server, bodies):
    """A lone client's latency less the sampler's time, in short turns so that the machine's drift falls on both."""
    sampler = Sampler(load_model(), SamplerOptions(device="cpu"))
    differences = []
    for _ in range(30):
        latencies, _ = load(server.base_url.port, bodies, 1, 0.25)
        alone = median_seconds({"": lambda: sampler(sampler.probe)}, budget=0.25)[""]
        differences.append(np.median(latencies) - alone)
    return np.median(differences)


if __name__ == "__main__":
    describe_machine()
    files = sorted((real_images() / "cifar100-test").glob("*/000.png"))
    bodies = [json.dumps({"images": [base64.b64encode(file.read_bytes()).decode()]}).encode() for file in files]
    with calibserve() as server:
        ours, beyond = measure(server, bodies), overhead(server, bodies)
    peers = []
    for batch in (2, 4, 16):
        with running(
            [sys.executable, Path(__file__).with_name("litserve_peer.py").resolve(), "{port}", batch]
        ) as server:
            peers.append(measure(server, bodies))

    def row(clients):
        (rate, median, p99), (their_rate, their_median, their_p99) = ours[clients], max(each[clients] for each in peers)
        return {
            "clients": clients,
            "requests/s": rate,
            "LitServe": their_rate,
            "×": rate / their_rate,
            "p50, ms": median,
            "LitServe p50": their_median,
            "p99, ms": p99,
            "LitServe p99": their_p99,
        }

    show(
        "The bundled model at L = 32; LitServe at the best of batch limits 2, 4 and 16", [row(each) for each in CLIENTS]
    )
    print(f"\nFor one client, everything outside the sampler takes {1e3 * beyond:.2f} ms.")
