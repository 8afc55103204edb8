"""Servers on loopback, and a load generator light enough to share their cores."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

COMMAND = str(Path(sys.executable).with_name("calibserve"))
TOKEN = "benchmark"


@contextmanager
def running(command):
    """Yields a client with the process and the seconds that it took to be ready. `{port}` is filled in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        start = time.perf_counter()
        arguments = [str(each).format(port=port) for each in command]
        process = psutil.Popen(
            arguments,
            cwd=folder,
            env=os.environ | {"CALIBSERVE_ADMIN_TOKEN": TOKEN},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300, trust_env=False)
            while not _is_ready(client):
                if process.poll() is not None or time.perf_counter() - start > 180:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.1)
            client.process, client.start_up = process, time.perf_counter() - start
            yield client
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
            process.wait()


def calibserve(*flags):
    return running([COMMAND, "serve", "--port", "{port}", "--device", "cpu", *flags])


def load(port, bodies, clients, seconds):
    """Each client posts JSON back to back on one connection. Returns the latencies, and the time that all took."""
    head = (
        b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    )
    requests, latencies = [head % len(body) + body for body in bodies], []

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + seconds:
            writer.write(requests[len(latencies) % len(requests)])
            answer = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", answer)[1]))
            assert answer.startswith(b"HTTP/1.1 200"), content
            latencies.append(time.perf_counter() - sent)
        writer.close()

    async def everyone():
        await asyncio.gather(*(client() for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(everyone())
    return latencies, time.perf_counter() - start


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _is_ready(client):
    try:
        return client.get("/readyz").status_code == 200
    except httpx.TransportError:
        return False
