"""Requests a second and latency over HTTP, beside LitServe with the same network, L and cores.

All the servers run at once and are loaded in short turns, so that drift in the machine's speed falls on all alike.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from harness import describe_machine, median_seconds, real_images, show
from inputs import as_request, pngs
from servers import COMMAND, calibserve, load, running

from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

CLIENTS = (1, 8, 64)
BATCH_LIMITS = (2, 4, 16)


def int8_model():
    folder = real_images() / "int8-model"
    if not folder.exists():
        subprocess.run([COMMAND, "quantize", real_images() / "cifar100-test", "-o", folder], check=True)
    return str(folder)


def in_turns(servers, bodies, clients, turns, seconds):
    """Each server's requests a second in each turn, and its 99th percentile of latency in milliseconds."""
    rates, latencies = {name: [] for name in servers}, {name: [] for name in servers}
    for turn in range(turns):
        for name, server in list(servers.items())[:: (-1) ** turn]:
            taken, total = load(server.base_url.port, bodies, clients, seconds)
            rates[name].append(len(taken) / total)
            latencies[name] += taken
    return rates, {name: 1e3 * np.percentile(each, 99) for name, each in latencies.items()}


def against_litserve(ours, peers, bodies):
    for clients in CLIENTS:
        rates, p99 = in_turns(ours | peers, bodies, clients, turns=3, seconds=2)
        rate = {name: np.median(each) for name, each in rates.items()}
        best = max(peers, key=rate.get)
        row = {"clients": clients, "LitServe, /s": rate[best], "LitServe p99, ms": p99[best]}
        for name in ours:
            row |= {f"{name}, /s": rate[name], f"{name} ×": rate[name] / rate[best], f"{name} p99, ms": p99[name]}
        yield row


def overhead(name, server, model, bodies):
    """A lone client's latency less the sampler's time."""
    sampler = Sampler(load_model(model), SamplerOptions(device="cpu"))
    turns = []
    for _ in range(20):
        latencies, _ = load(server.base_url.port, bodies, 1, 0.25)
        turns.append((np.median(latencies), median_seconds({"": lambda: sampler(sampler.probe)}, budget=0.25)[""]))
    whole, alone = 1e3 * np.array(turns).T
    return {
        "model": name,
        "request": np.median(whole),
        "sampler": np.median(alone),
        "outside": np.median(whole - alone),
    }


def audit_cost(plain, bodies):
    """Each turn is long enough to hold the writes of its own draws."""
    with calibserve("--audit-share", 0.02) as audited:
        rates, _ = in_turns({"plain": plain, "audited": audited}, bodies, clients=8, turns=24, seconds=1.5)
    losses = 100 * (1 - np.divide(rates["audited"], rates["plain"]))
    yield {"throughput lost, %": losses.mean(), "standard error": losses.std(ddof=1) / len(losses) ** 0.5}


if __name__ == "__main__":
    describe_machine()
    bodies, models = [as_request(each) for each in pngs()], {"default": None, "int8": int8_model()}
    with calibserve() as default, calibserve("--model", models["int8"]) as int8:
        ours = {"default": default, "int8": int8}
        show("Milliseconds for one client", [overhead(name, ours[name], models[name], bodies) for name in ours])
        show("--audit-share 0.02 against 0, with 8 clients", list(audit_cost(default, bodies)))
        with ExitStack() as stack:
            peer = [sys.executable, Path(__file__).with_name("litserve_peer.py").resolve(), "{port}"]
            peers = {limit: stack.enter_context(running([*peer, limit])) for limit in BATCH_LIMITS}
            rows = list(against_litserve(ours, peers, bodies))
    show("The bundled model at L = 32; LitServe at the best of batch limits 2, 4 and 16", rows)
