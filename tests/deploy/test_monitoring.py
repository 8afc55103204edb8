import json
import subprocess

import httpx

from support import ROOT, background, eventually, free_port, program
from support.data import validation_file

FOLDER = ROOT / "deploy" / "prometheus"


def test_the_rules_pass_their_unit_tests():
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "rules.test.yml"]):
        assert subprocess.run([program("promtool"), *arguments], cwd=FOLDER).returncode == 0


def test_metrics_follow_prometheus_naming(server):
    assert (
        subprocess.run([program("promtool"), "check", "metrics"], input=server.get("/metrics").content).returncode == 0
    )


def test_svhn_fires_the_drift_alert_cifar_does_not_and_every_panel_has_data(serve, real_images, tmp_path):
    prometheus, server, address = program("prometheus"), serve(), f"127.0.0.1:{free_port()}"
    config = (
        (FOLDER / "prometheus.yml").read_text().replace("15s", "500ms").replace("rules.yml", str(FOLDER / "rules.yml"))
    )
    (tmp_path / "prometheus.yml").write_text(config.replace("calibserve:8000", f"127.0.0.1:{server.port}"))

    def query(expression):
        try:
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.TransportError:
            return []
        rows = response.json()["data"]["result"] if response.status_code == 200 else []
        return [row for row in rows if row["value"][1] != "NaN"]

    def send(files):
        for start in range(0, len(files), 100):
            parts = [("files", file.read_bytes()) for file in files[start : start + 100]]
            assert server.post("/v1/predict", files=parts).status_code == 200

    def firing():
        return {row["metric"]["alertname"] for row in query('ALERTS{alertstate="firing"}')}

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with background([prometheus, *flags], tmp_path):
        eventually(lambda: query("calibserve_store_up"), 60)
        send(sorted((real_images / "cifar100-test").glob("*/08[0-3].png")))
        eventually(lambda: query("job:calibserve_scored:increase10m >= 400"))
        assert firing() == set()
        send(sorted((real_images / "svhn").glob("*/*.png"))[::2])
        eventually(lambda: firing() == {"CalibserveScoreDrift", "CalibserveFlagRate"})

        assert server.refit(validation_file()).status_code == 422
        dashboard = json.loads((ROOT / "deploy/grafana/dashboards/calibserve.json").read_text())
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            assert query(target["expr"].replace("$job", "calibserve").replace("$__rate_interval", "1m")), target
