"""Every route and command as a user calls it, on small and large inputs, beside the work that it cannot avoid."""

import base64
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
from harness import collected, describe_machine, median_seconds, noisy_stack, real_images, show
from inputs import photograph, pngs, saved
from PIL import Image
from servers import COMMAND, calibserve, peak_megabytes

from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler
from calibserve.service import Predictor


def sampling(passes, count):
    sampler = Sampler(load_model(), SamplerOptions(passes=passes, device="cpu"))
    pixels = sampler.probe.repeat(count, axis=0)
    return lambda: sampler(pixels)


def timed(server, name, path, floor=None, **request):
    def call():
        server.request("POST" if request else "GET", path, **request).raise_for_status()

    times = median_seconds({"request": call} | ({"floor": floor} if floor else {}), budget=1)
    return {
        "request": name,
        "ms": 1e3 * times["request"],
        "the sampler alone, ms": floor and 1e3 * times["floor"],
        "server's peak so far, MB": peak_megabytes(server),
    }


def routes():
    one, many = sampling(32, 1), sampling(32, 256)
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(each))) for each in pngs()])
    texts = [base64.b64encode(each).decode() for each in pngs()]
    infer = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": texts[:1]}]}
    logits = noisy_stack(256, 32)[0].numpy()
    with calibserve() as server:
        print(f"\nReady {server.start_up:.1f} s after starting.")
        for path in (
            "/healthz",
            "/v1/model",
            "/v1/monitor",
            "/metrics",
            "/",
            "/admin/calibrations",
            "/admin/calibrations/1",
        ):
            yield timed(server, f"GET {path}", path)
        for name, path, floor, request in [
            ("one 32×32 PNG", "/v1/predict", one, {"content": pngs()[0]}),
            ("the same through /v2", "/v2/models/cifar100-small/infer", one, {"content": json.dumps(infer)}),
            ("a 12-megapixel JPEG", "/v1/predict", one, {"content": photograph("JPEG", quality=90)}),
            ("a 12-megapixel PNG", "/v1/predict", one, {"content": photograph("PNG", compress_level=1)}),
            ("256 images, multipart", "/v1/predict", many, {"files": [("files", each) for each in pngs()]}),
            ("256 images, JSON", "/v1/predict", many, {"content": json.dumps({"images": texts})}),
            ("256 images, .npy", "/v1/predict", many, {"content": saved(np.save, pixels)}),
            ("logits 1×32×100, JSON", "/v1/recalibrate", None, {"content": as_json(logits[:1])}),
            ("logits 256×32×100, JSON", "/v1/recalibrate", None, {"content": as_json(logits)}),
            ("logits 256×32×100, .npy", "/v1/recalibrate", None, {"content": saved(np.save, logits)}),
        ]:
            yield timed(server, name, path, floor, **request)
    floor = sampling(200, 256)
    with calibserve("--passes", 200) as server:
        yield timed(server, "256 images at L = 200", "/v1/predict", floor, content=saved(np.save, pixels))
    with calibserve("--model", "none") as server:
        wide, labels = (each.numpy() for each in noisy_stack(2000, 32, 1000))
        yield timed(server, "refit 2,000×32×1,000", "/admin/refit", content=saved(np.savez, logits=wide, labels=labels))
        for rows in (1, 256):
            yield timed(server, f"logits {rows}×32×1,000, .npy", "/v1/recalibrate", content=saved(np.save, wide[:rows]))


def audit_routes():
    """With 10,000 images drawn and labelled, which is as many as a refit takes."""
    data = np.load(collected("cifar100-test"))
    order = np.random.default_rng(0).permutation(len(data["labels"]))
    logits, labels = data["logits"][order], data["labels"][order].tolist()
    with calibserve("--audit-share", 1) as server:
        ids = []
        for part in np.split(logits, 10):
            answer = server.post("/v1/recalibrate", content=saved(np.save, part)).json()
            ids += [each["audit_id"] for each in answer["predictions"]]
            time.sleep(0.5)
        given = [{"audit_id": each, "label": label} for each, label in zip(ids, labels, strict=True)]
        table = "audit_id,label\n" + "".join(f"{each},{label}\n" for each, label in zip(ids, labels, strict=True))
        yield timed(server, "one label", "/v1/feedback", json={"labels": given[:1]})
        yield timed(server, "10,000 labels, JSON", "/v1/feedback", json={"labels": given})
        yield timed(server, "10,000 labels, CSV", "/v1/feedback", content=table)
        yield timed(server, "GET /v1/monitor", "/v1/monitor")
        yield timed(server, "GET /metrics", "/metrics")
        yield timed(server, "refit from those labels", "/admin/refit?source=feedback&activate=never", content=b"")


def python_calls():
    files = sorted((real_images() / "cifar100-test").glob("*/09?.png"))
    predictor = Predictor.load(store="sqlite://")
    for name, images, count in (("one path", files[0], 1), ("1,000 paths", files, 1000)):
        times = median_seconds({"call": partial(predictor.predict, images), "floor": sampling(32, count)})
        yield {"Predictor.predict": name, "ms": 1e3 * times["call"], "the sampler alone, ms": 1e3 * times["floor"]}


def as_json(logits):
    return json.dumps({"logits": logits.tolist()})


def refit_under_load():
    logits, labels = noisy_stack(8000, 200)
    with tempfile.TemporaryFile() as file, calibserve() as server, ThreadPoolExecutor() as pool:
        np.savez(file, logits=logits.numpy(), labels=labels.numpy())

        def refit(method):
            file.seek(0)
            start = time.perf_counter()
            server.post(
                f"/admin/refit?activate=never&method={method}", content=iter(lambda: file.read(2**20), b"")
            ).raise_for_status()
            return time.perf_counter() - start

        def until(done, call, pause):
            latencies = []
            while not done.done():
                start = time.perf_counter()
                call().raise_for_status()
                latencies.append(time.perf_counter() - start)
                time.sleep(pause)
            return latencies

        for method, clients in (("sp-ts", 0), ("auto", 0), ("auto", 4)):
            running = pool.submit(refit, method)
            predicting = [
                pool.submit(until, running, lambda: server.post("/v1/predict", content=pngs()[0]), 0)
                for _ in range(clients)
            ]
            probes = until(running, lambda: server.get("/healthz"), 0.02)
            latencies = [latency for each in predicting for latency in each.result()]
            yield {
                "method": method,
                "clients": clients,
                "refit, s": running.result(),
                "slowest /healthz, ms": 1e3 * max(probes),
                "predictions/s": len(latencies) / running.result(),
                "slowest prediction, ms": 1e3 * max(latencies, default=0),
                "server's peak, MB": peak_megabytes(server),
            }


def commands():
    images = real_images() / "cifar100-test"
    half = sampling(32, 5000)  # Runs before and after, since the machine's speed drifts.
    with tempfile.TemporaryDirectory() as folder:
        logits, labels = noisy_stack(10_000, 1)
        table, header = np.column_stack([logits[:, 0], labels]), ",".join([*map(str, range(100)), "label"])
        np.savetxt(Path(folder, "v.csv"), table, "%.7g", ",", header=header, comments="")
        for name, floor, *arguments in [
            ("--help", None, "--help"),
            ("predict, one image", None, "predict", images / "apple" / "000.png"),
            ("predict, 10,000 images to CSV", half, "predict", images, "--csv", "answers.csv"),
            ("fit, a folder of 10,000 images", None, "fit", images),
            ("quantize, 10,000 images", None, "quantize", images, "-o", "int8"),
            ("collect, 10,000 images", half, "collect", images, "-o", "v.npz"),
            ("fit, 10,000×32×100", None, "fit", "v.npz", "-o", "c.json"),
            ("fit, a 10,000×100 CSV", None, "fit", "v.csv"),
            ("evaluate, 10,000×32×100, all methods", None, "evaluate", "v.npz", "--report", "r.html"),
        ]:
            run = partial(subprocess.run, [COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
            before, taken, after = (each and timeit(each, number=1) for each in (floor, run, floor))
            yield {"command": name, "s": taken, "the sampler alone, s": floor and before + after}


if __name__ == "__main__":
    os.environ["CALIBSERVE_DEVICE"] = "cpu"
    describe_machine()
    parts = {
        "routes": ("Median time of a request; the bundled model at L = 32, unless stated", routes),
        "audit": ("The audit routes, with 10,000 labelled images", audit_routes),
        "python": ("From Python, with no server", python_calls),
        "refit": ("A refit on 8,000 × 200 × 100 logits (640 MB): upload, three approaches, gate", refit_under_load),
        "commands": ("One run of each command, start-up included", commands),
    }
    for name in sys.argv[1:] or parts:
        show(parts[name][0], list(parts[name][1]()))
