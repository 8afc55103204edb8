import sys
from argparse import Namespace

import numpy as np
from tabulate import tabulate

from ...models.images.folders import find_images
from ..calibration import store
from ..calibration.active_version import Active
from ..calibration.compatibility import Subject
from ..errors import SetupError
from ..inference.answer import Answer, Choice, predict
from ..wiring import open_store
from .batches import batches, sampler_for


def run(args: Namespace) -> None:
    settings = args.settings
    files = [file for path in args.images for file in (find_images(path) if path.is_dir() else [path])]
    if missing := [file for file in files if not file.exists()]:
        raise SetupError(f"there is no file {missing[0]}")
    if not files:
        raise SetupError(f"there are no images in {args.images[0]}")
    sampler = sampler_for(len(files), settings)
    subject = Subject.of(sampler)
    # Answer as a server here would, but create no store, and put no file live in one.
    url = settings.store if not settings.calibration and store.exists(settings.store) else store.IN_MEMORY
    choice = Choice.of(Active(open_store(url, settings, subject, sampler)).version, args.approach)
    table = np.concatenate([predict(sampler, [(pixels, choice)])[0] for pixels in batches(files, sampler)])
    answer = Answer.of(table, subject, choice, sampler.passes, settings.ood_percentile)
    if args.json:
        sys.stdout.buffer.write(answer.as_json(args.top_k) + b"\n")
        return
    rows = [
        {
            "image": str(file) if str(file).isprintable() else ascii(str(file)),
            "entropy": f"{each['entropy']:.2f}",
            "percentile": f"{ood['entropy_percentile']:.0%}{' OOD' * ood['flagged']}"
            if (ood := each["ood"])
            else "no fit",
            "classes": ", ".join(f"{top['label']} {top['probability']:.1%}" for top in each["top"]),
        }
        for file, each in zip(files, answer.as_dict(args.top_k)["predictions"], strict=True)
    ]
    print(tabulate(rows, "keys", disable_numparse=True))
