import sys
from argparse import Namespace

from tabulate import tabulate

from ...models.images.folders import find_images
from ..errors import SetupError
from ..inference.answer import to_json
from ..inference.predictor import Predictor


def run(args: Namespace) -> None:
    settings = args.settings
    files = [file for path in args.images for file in (find_images(path) if path.is_dir() else [path])]
    if missing := [file for file in files if not file.exists()]:
        raise SetupError(f"there is no file {missing[0]}")
    if not files:
        raise SetupError(f"there are no images in {args.images[0]}")
    predictor = Predictor.from_settings(settings, len(files))
    answer = predictor.predict(files, approach=args.approach, top_k=args.top_k)
    print(predictor.source, file=sys.stderr)
    if args.json:
        sys.stdout.buffer.write(to_json(answer) + b"\n")
        return
    rows = [
        {
            "image": str(file) if str(file).isprintable() else ascii(str(file)),
            "entropy": f"{each.entropy:.2f}",
            "percentile": f"{each.ood.entropy_percentile:.0%}{' OOD' * each.ood.flagged}" if each.ood else "no fit",
            "classes": ", ".join(f"{top.label} {top.probability:.1%}" for top in each.top),
        }
        for file, each in zip(files, answer.predictions, strict=True)
    ]
    print(tabulate(rows, "keys", disable_numparse=True))
