import json
from argparse import Namespace

from ...calibrators import run_trial
from ..calibration.gate import judge
from ..calibration.refit import parse_approaches
from ..calibration.reports import calibration_report, calibration_summary
from .datasets import load_sets
from .outputs import check_writable


def run(args: Namespace) -> None:
    check_writable(args.output, args.file, args.labels)
    approaches = parse_approaches(args.approaches)
    trial = run_trial(load_sets(args, {})[0], args.method, approaches, shift=args.shift)
    if args.output:
        trial.calibration.save(args.output)
    _, verdict = judge(trial, rival=None)
    if args.json:
        print(json.dumps(calibration_report(trial.calibration) | {"reason": verdict}))
    else:
        print(f"{calibration_summary(trial.calibration)}\n\nIt is {verdict}.")
