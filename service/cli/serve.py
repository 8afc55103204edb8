import logging
import os
from argparse import Namespace

from ..http.server import serve
from ..monitoring.logs import log_as_json


def run(args: Namespace) -> None:
    log_as_json(args.settings.log_level)
    status = serve(args.settings)
    logging.shutdown()
    # A refit that outlasted the drain cannot be interrupted, and a normal exit would wait for it. The store is safe.
    os._exit(status)
