"""A throwaway PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from . import background, eventually, free_port, program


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

    @contextmanager
    def frozen(self):
        """Stop every process of this server. Its connections stay open, and nothing answers on them."""
        leader = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
        leader.suspend()
        processes = leader.children()
        try:
            for process in processes:
                process.suspend()
            yield
        finally:
            for process in [*processes, leader]:
                process.resume()

    @contextmanager
    def pooled(self, folder):
        """The address of a PgBouncer that hands one server connection to each transaction in turn."""
        port = free_port()
        (self._folder / "pooler.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self._port} user=calibserve\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        as_user = ["--user", self._user] if self._user else []
        with background([program("pgbouncer"), *as_user, self._folder / "pooler.ini"], folder):
            eventually(lambda: "process up" in (folder / "pgbouncer.log").read_text())
            yield self.url.replace(str(self._port), str(port))

    def _run(self, *command, check=True):
        subprocess.run(
            [*command, "-D", self._folder / "data"],
            cwd=self._folder,
            user=self._user,
            check=check,
            stdout=subprocess.DEVNULL,
        )
