"""`calibserve evaluate`: say how far to trust a model, and compare every method on its validation set."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ...calibrators import METHODS, Policy, evaluate
from ...calibrators.evaluation.report import render_report, render_text
from ...calibrators.evaluation.results import HELD_OUT
from ...calibrators.files.atomic import atomic_write
from ..errors import SetupError
from .datasets import load_sets
from .outputs import check_writable


def run(args: Namespace) -> None:
    paths = _named_paths(args.ood)
    check_writable(args.report, args.file, args.labels, *paths.values())
    data, ood = load_sets(args, paths)
    policy = Policy(**args.settings.model_dump(include={"max_error", "coverage", "ood_percentile"}))
    methods = args.method or METHODS
    evaluation = evaluate(data, ood, methods=methods, splits=args.splits, shift=args.shift, policy=policy)
    print(json.dumps(evaluation.as_json()) if args.json else render_text(evaluation))
    if args.report:
        with atomic_write(args.report) as file:
            file.write(render_report(evaluation, args.file.name).encode(errors="replace"))


def _named_paths(flags: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for text in flags:
        name, _, path = text.partition("=")
        if not name or not path or name in (*paths, HELD_OUT):
            raise SetupError(f"--ood takes NAME=PATH, each with a name of its own, not {text!r}")
        paths[name] = Path(path).expanduser()
    return paths
