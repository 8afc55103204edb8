"""A real `calibserve serve` process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from . import eventually
from .forked import ForkedCommand

TOKEN = "open-sesame-7f3a"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
COMMAND = str(Path(sys.executable).with_name("calibserve"))


def clean_environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("CALIBSERVE_")} | extra


class Server:
    """It starts as a fork, which is quicker, unless a `command` is given to run."""

    def __init__(self, folder, *flags, token=TOKEN, env=None, command=None, constants=None):
        self.folder = folder
        self.uploads = Path(tempfile.mkdtemp(dir=folder))
        self._log = self.uploads.with_suffix(".log")
        environment = clean_environment(CALIBSERVE_ADMIN_TOKEN=token or "", TMPDIR=str(self.uploads), **env or {})
        arguments = ["serve", "--port", "0", "--device", "cpu", *map(str, flags)]
        with self._log.open("w") as log:
            if command:
                self.process = subprocess.Popen([*command, *arguments], cwd=folder, env=environment, stderr=log)
            else:
                self.process = ForkedCommand(arguments, folder, environment, self._log, constants or {})
        try:
            self.url = eventually(self._address, 120)
        except BaseException:
            self.process.kill()
            raise
        self.port = int(self.url.rpartition(":")[2])
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.get, self.post = self.client.get, self.client.post

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def admin(self, method, path, **options):
        return self.client.request(method, f"/admin/{path}", headers=ADMIN, **options)

    def refit(self, content, **query):
        return self.admin("POST", "refit", content=content, params=query)

    def predict(self, content, **query):
        response = self.post("/v1/predict", content=content, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def probabilities(self, content, **query):
        return self.predict(content, **query)["predictions"][0]["probabilities"]

    def version(self):
        return self.get("/v1/model").json()["calibration"]["version"]

    def metric(self, name, /, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples
        ]
        return sum(
            each.value
            for each in samples
            if each.name == f"calibserve_{name}" and labels.items() <= each.labels.items()
        )

    def _address(self):
        assert self.process.poll() is None, self.log
        return next((json.loads(line)["url"] for line in self.log.split("\n")[:-1] if '"url"' in line), None)


def refused(response, status, *words):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    for word in words:
        assert word in response.json()["error"]
