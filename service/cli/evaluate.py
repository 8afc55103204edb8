import json
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from ...calibrators import METHODS, DataError, evaluate
from ...calibrators.evaluation.protocol import HELD_OUT
from ...calibrators.evaluation.tables import summary
from ...calibrators.files.validation import read_unlabelled
from ..errors import SetupError
from .files import check_writable, validation_set


def run(args: Namespace) -> None:
    paths: dict[str, Path] = {}
    for text in args.ood:
        name, _, path = text.partition("=")
        if not name or not path or name in (*paths, HELD_OUT):
            raise SetupError(f"--ood takes NAME=FILE, each with a name of its own, not {text!r}")
        paths[name] = Path(path).expanduser()
    check_writable(args.report, args.file, args.labels, *paths.values())
    data, ood = validation_set(args), {}
    for name, file in paths.items():
        try:
            ood[name] = read_unlabelled(file, data, args.layout).to(data.logits.device)
        except DataError as error:
            raise DataError(f"{file}: {error}") from None

    evaluation = evaluate(data, ood, methods=args.method or METHODS, splits=args.splits, shift=args.shift)
    print(
        json.dumps(evaluation.as_json()) if args.json else tabulate(summary(evaluation), "keys", disable_numparse=True)
    )
    if args.report:
        from ...calibrators.evaluation.report import render_report  # Matplotlib takes half a second to import.

        args.report.write_text(render_report(evaluation, args.file.name), encoding="utf-8")
