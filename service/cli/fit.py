import json
from argparse import Namespace

from ...calibrators import run_trial
from ..calibration.gate import judge
from ..calibration.refit import parse_approaches
from ..calibration.reports import calibration_report, calibration_summary
from ..calibration.versions import NO_VERSION
from .datasets import load_sets
from .outputs import check_writable


def run(args: Namespace) -> None:
    check_writable(args.output, args.file, args.labels)
    approaches = parse_approaches(args.approaches)
    data = load_sets(args, {})[0]
    trial = run_trial(data, args.method, approaches, shift=args.shift)
    if args.output:
        trial.calibration.save(args.output)
    verdict = judge(trial, data, NO_VERSION, None).finding
    if args.json:
        print(json.dumps(calibration_report(trial.calibration) | {"reason": verdict}))
    else:
        print(f"{calibration_summary(trial.calibration)}\n\nIt is {verdict}.")
