import json
import subprocess

import httpx

from support import ROOT, background, eventually, free_port, program
from support.data import validation_file
from support.server import ADMIN

FOLDER = ROOT / "deploy" / "prometheus"


def test_the_rules_pass_their_unit_tests():
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "rules.test.yml"]):
        assert subprocess.run([program("promtool"), *arguments], cwd=FOLDER).returncode == 0


def test_metrics_follow_prometheus_naming(server):
    assert (
        subprocess.run([program("promtool"), "check", "metrics"], input=server.get("/metrics").content).returncode == 0
    )


def test_real_traffic_raises_and_clears_the_drift_alerts_and_every_panel_has_data(serve, real_images, tmp_path):
    prometheus, address = program("prometheus"), f"127.0.0.1:{free_port()}"
    server = serve("--audit-share", 1)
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
        """Have the images answered, and return the audit labels that their folders give."""
        labels = []
        for start in range(0, len(files), 100):
            batch = files[start : start + 100]
            response = server.post("/v1/predict", files=[("files", file.read_bytes()) for file in batch])
            for file, answer in zip(batch, response.raise_for_status().json()["predictions"], strict=True):
                labels.append({"audit_id": answer["audit_id"], "label": file.parent.name})
        return labels

    def images(pattern):
        return sorted(real_images.glob(pattern))

    def firing():
        return {row["metric"]["alertname"] for row in query('ALERTS{alertstate="firing"}')}

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with background([prometheus, *flags], tmp_path):
        eventually(lambda: query("calibserve_store_up"), 60)
        labels = send(images("cifar100-test/*/08[0-3].png"))
        assert server.post("/v1/feedback", json={"labels": labels}, headers=ADMIN).status_code == 200
        eventually(lambda: query("calibserve_drift_images > 390 and calibserve_audit_labelled == 400"))
        assert firing() == set()
        send(images("svhn/*/*.png")[::46])  # These make up a tenth of the window.
        eventually(lambda: firing() == {"CalibserveScoreDrift", "CalibserveFlagRate"})
        send(images("cifar100-test/[ab]*/0[7-9]?.png"))
        eventually(lambda: firing() == {"CalibserveScoreDrift"})  # They are familiar, but of only 15 classes.

        assert server.refit(validation_file()).status_code == 422
        dashboard = json.loads((ROOT / "deploy/grafana/dashboards/calibserve.json").read_text())
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            assert query(target["expr"].replace("$job", "calibserve").replace("$__rate_interval", "1m")), target
