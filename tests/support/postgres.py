"""A throwaway PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import free_port, program


class Postgres:
    def __init__(self):
        self._initdb, self._pg_ctl = program("initdb"), program("pg_ctl")
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder, self._port = Path(tempfile.mkdtemp()), free_port()
        self.url = f"postgresql://calibserve:hunter2@127.0.0.1:{self._port}/postgres"
        if self._user:
            shutil.chown(self._folder, self._user)

    def __enter__(self):
        self._run(self._initdb, "--username=calibserve", "--auth=trust", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self._run(self._pg_ctl, "stop", "--mode=immediate", check=False)
        shutil.rmtree(self._folder)

    def start(self):
        self._run(self._pg_ctl, "start", "--log=log", "-o", f"-h 127.0.0.1 -p {self._port} -k {self._folder}")

    def crash(self):
        self._run(self._pg_ctl, "stop", "--mode=immediate")

    def _run(self, *command, check=True):
        subprocess.run(
            [*command, "-D", self._folder / "data"],
            cwd=self._folder,
            user=self._user,
            check=check,
            stdout=subprocess.DEVNULL,
        )
