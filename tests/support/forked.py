"""Start a command in a real process quickly, by forking one that has already imported torch."""

import multiprocessing
import os
import sys
from functools import reduce
from importlib import import_module

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["calibserve.service.http.server", "torch._dynamo", "torch.export._trace"])


class ForkedCommand:
    """As much of `subprocess.Popen` as the tests use. `constants` replaces module constants, by their dotted names."""

    def __init__(self, arguments, cwd, env, log, constants):
        self._process = _context.Process(target=_run, args=(arguments, cwd, env, log, constants))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(arguments, cwd, env, log, constants):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    import_module("tempfile").tempdir = None  # It has cached the parent's TMPDIR.
    for path, value in constants.items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, import_module("calibserve")), name, value)
    sys.exit(import_module("calibserve.service.cli.main").main(arguments))
