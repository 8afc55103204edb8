"""The manifests against a real API server, and the behaviour that they rely on against real processes."""

import json
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from calibserve.service import VERSION
from support import ROOT, background, eventually, free_port, program
from support.data import encoded, picture, validation_file
from support.server import ADMIN, clean_environment

HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 2s
    timeout client 30s
    timeout server 30s
listen calibserve
    bind 127.0.0.1:{}
    option httpchk GET /readyz
    default-server check inter 200ms fall 1 rise 1
    server a 127.0.0.1:{}
    server b 127.0.0.1:{}
"""


def test_compose_binds_to_loopback_and_has_no_default_secret():
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml", "--env-file", "/dev/null"]
    printed = subprocess.check_output(
        [program("docker-compose"), *files, "config", "--format", "json"], cwd=ROOT, env=clean_environment()
    )
    services = json.loads(printed)["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert services["calibserve"]["environment"]["CALIBSERVE_ADMIN_TOKEN"] == ""
    assert services["calibserve"]["build"]["args"] == {"TORCH": "cu130"}


@pytest.mark.parametrize("name", ["calibserve", "registry.example.com:5000/team/classifier"])
def test_both_variants_take_the_image_name_from_the_base_and_the_tag_of_this_release(name, tmp_path):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    base = folder / "base/kustomization.yaml"
    base.write_text(base.read_text().replace("newTag:", f'newName: "{name}", newTag:'))
    for build in ([program("kustomize"), "build"], [program("kubectl"), "kustomize"]):
        for variant, tag in {"base": VERSION, "gpu": f"{VERSION}-cu130"}.items():
            assert f"image: {name}:{tag}\n" in subprocess.check_output([*build, folder / variant], text=True)


def test_an_api_server_accepts_the_manifests_under_the_restricted_standard(tmp_path):
    etcd, api_server, kubectl, kustomize = map(program, ("etcd", "kube-apiserver", "kubectl", "kustomize"))
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run([program("openssl"), "genrsa", "-out", tmp_path / "key.pem", "2048"], check=True)
    (tmp_path / "tokens.csv").write_text("test-token,test,1,system:masters\n")
    etcd_flags = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}"]
    etcd_flags += [f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"]
    api_flags = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
    ]
    api_flags += [
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
    ]
    api_flags += [
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-account-issuer=test",
    ]
    client = [
        kubectl,
        "--kubeconfig=/dev/null",
        "--cache-dir=cache",
        f"--server=https://127.0.0.1:{port}",
        "--token=test-token",
    ]

    def run(*arguments, given=None):
        return subprocess.run(
            [*client, "--insecure-skip-tls-verify", *arguments],
            cwd=tmp_path,
            input=given,
            capture_output=True,
            text=True,
        )

    with background([etcd, *etcd_flags], tmp_path), background([api_server, *api_flags], tmp_path):
        eventually(lambda: run("get", "--raw", "/readyz").returncode == 0, 90)
        for variant in ("base", "gpu"):
            run("create", "namespace", variant)
            assert run("label", "namespace", variant, "pod-security.kubernetes.io/warn=restricted").returncode == 0
            manifests = subprocess.check_output([kustomize, "build", ROOT / "deploy/kubernetes" / variant], text=True)
            applied = run(
                "apply", "-n", variant, "--validate=strict", "--warnings-as-errors", "-f", "-", given=manifests
            )
            assert (applied.returncode, applied.stdout.count("created")) == (0, 4), applied.stderr
        deployment, autoscaler = (
            json.loads(run("get", "-n", "gpu", kind, "calibserve", "-o", "json").stdout)["spec"]
            for kind in ("deployment", "hpa")
        )
    pod = deployment["template"]["spec"]
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert [each["pods"]["metric"]["name"] for each in autoscaler["metrics"]] == ["calibserve_queue_depth_images"]
    assert pod["enableServiceLinks"] is False
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_a_rolling_restart_with_a_refit_in_between_loses_no_request(serve, tiny_model, postgres, tmp_path):
    haproxy, (front, *ports) = program("haproxy"), (free_port() for _ in range(3))
    (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(front, *ports))
    client, image, done = (
        httpx.Client(base_url=f"http://127.0.0.1:{front}", timeout=30, trust_env=False),
        encoded(picture()),
        threading.Event(),
    )

    def start(port):
        flags = "--store", postgres.url, "--drain-delay", 1.5, "--port", port, "--threads", 1
        return serve("--model", tiny_model, "--engine", "plain", *flags)  # The plain engine starts soonest.

    def traffic():
        versions, deadline = [], time.monotonic() + 180
        while not done.wait(0.01) and time.monotonic() < deadline:
            versions.append(
                client.post("/v1/predict", content=image).raise_for_status().json()["calibration"]["version"]
            )
        return versions

    with ThreadPoolExecutor() as pool:
        replicas = list(pool.map(start, ports))
    with background([haproxy, "-f", "haproxy.cfg"], tmp_path), ThreadPoolExecutor() as pool:
        eventually(
            lambda: (
                subprocess.run([program("curl"), "-sf", "--noproxy", "*", f"{client.base_url}/readyz"]).returncode == 0
            )
        )
        callers = [pool.submit(traffic) for _ in range(4)]
        try:
            for replica in replicas:
                replica.process.terminate()
                assert replica.process.wait(30) == 0
                restarted = start(replica.port)
                eventually(lambda restarted=restarted: restarted.metric("requests_total", route="/v1/predict") > 0)
                if replica is replicas[0]:
                    assert client.post("/admin/refit", content=validation_file(), headers=ADMIN).json()["activated"]
        finally:
            done.set()
        for caller in callers:
            assert (caller.result()[0], caller.result()[-1]) == (None, 1)
