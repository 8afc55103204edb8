import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT
from support.data import encoded, picture, validation_file
from support.server import Server


@pytest.mark.skipif(not os.environ.get("CALIBSERVE_TEST_ALL"), reason="downloads setuptools; set CALIBSERVE_TEST_ALL=1")
def test_a_wheel_serves_from_a_folder_with_its_own_models_package(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == {
        "calibserve"
    }

    # The new environment borrows this one's dependencies. That does not bring the editable install with them.
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    subprocess.run([*pip, "--python", home, "install", "--no-deps", wheel], check=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output([home / "bin/python", "-c", "import calibserve.service as s; print(s.__file__)"])
    assert Path(where.decode()).is_relative_to(site)

    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("raise SystemExit('the wrong package')")
    with Server(tmp_path, command=[home / "bin/python", "-m", "calibserve.service"]) as server:
        assert server.predict(encoded(picture()))["calibration"]["version"] == 1
        assert server.refit(validation_file(classes=100), activate="always").json()["version"] == 2
        assert "web/start.js" in server.get("/").text
        assert server.get("/web/start.js").status_code == 200
    (tmp_path / "v.npz").write_bytes(validation_file())
    evaluate = [home / "bin/calibserve", "evaluate", "v.npz", "--splits", "1", "--method", "ts", "--report", "r.html"]
    subprocess.run(evaluate, cwd=tmp_path, check=True)
