"""`calibserve fit`: fit a calibration with no server, and describe it."""

import json
import sys
from argparse import Namespace

from ...calibrators import Policy, run_trial
from ..calibration.gate import judge
from ..calibration.refit import parse_approaches
from ..calibration.reports import calibration_report, calibration_summary
from ..calibration.versions import NO_VERSION
from .datasets import load_sets
from .outputs import check_writable


def run(args: Namespace) -> None:
    check_writable(args.output, args.file, args.labels, args.class_names)
    approaches = parse_approaches(args.approaches)
    data, _ = load_sets(args, {})
    trial = run_trial(data, args.method, approaches, shift=args.shift, per_class=args.per_class)
    if args.output:
        trial.calibration.save(args.output)
    finding = judge(trial, data, NO_VERSION, None).finding
    policy = Policy(max_error=args.settings.max_error, coverage=args.settings.coverage)
    if args.json:
        print(json.dumps(calibration_report(trial.calibration, policy) | {"reason": finding}))
        return
    print(f"{calibration_summary(trial.calibration, policy)}\n\nIt is {finding}.")
    if args.output:
        print(f"Wrote {args.output}. Give it to `serve` or `predict` with --calibration.", file=sys.stderr)
    else:
        print("Nothing was saved; add -o calibration.json to keep this calibration.", file=sys.stderr)
