"""`calibserve predict`: answer image files as a server would, a batch at a time, so that memory stays flat."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...models.images.folders import is_image, walk_images
from ..errors import SetupError
from ..inference.options import Options, ResolvedOptions
from ..inference.predictor import Predictor
from ..served_model import leave_cores_to_the_model
from .batches import read_batches
from .outputs import check_writable
from .results import FileResult, print_json, print_table, write_csv


def run(args: Namespace) -> None:
    check_writable(args.csv, *args.images)
    if args.csv and args.csv.exists() and is_image(args.csv):
        raise SetupError(f"{args.csv} is an image, and would be overwritten; --csv takes the name of the file to write")
    if not any(path.exists() for path in args.images):
        raise SetupError(f"there is no file {args.images[0]}")
    name_lengths = Counter(len(str(file)) for file in _files(args.images))  # The paths themselves are not kept.
    if not (count := name_lengths.total()):
        raise SetupError(f"there are no images in {args.images[0]}")

    leave_cores_to_the_model()
    predictor = Predictor.from_settings(args.settings, count)
    options = predictor.resolve(Options(approach=args.approach, top_k=args.top_k))
    print(predictor.source, file=sys.stderr)
    failures = 0

    def results() -> Iterator[FileResult]:
        nonlocal failures
        for result in _answer(predictor, options, _files(args.images), count):
            failures += result.answer is None
            yield result

    if args.json:
        print_json(results(), predictor.wrap([], options))
    elif args.csv:
        write_csv(results(), args.csv)
    else:
        print_table(results(), name_width=max(name_lengths))
    if failures:
        raise SetupError(f"{failures:,} of {count:,} files could not be read; their rows say why")


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from walk_images(path) if path.is_dir() else [path]


def _answer(predictor: Predictor, options: ResolvedOptions, files: Iterator[Path], count: int) -> Iterator[FileResult]:
    model = predictor.require_model()
    for batch in read_batches(files, count, model.preprocessing, model.sampler.threads):
        answers = iter(predictor.answer_pixels(batch.pixels, options) if len(batch.pixels) else ())
        for file, error in zip(batch.files, batch.errors, strict=True):
            yield FileResult(file, None if error else next(answers), error)
