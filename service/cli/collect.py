from argparse import Namespace

import torch

from ...calibrators.files.validation import write_collected
from ...calibrators.validation_set import UnlabelledSet, ValidationSet
from ...models.images.folders import find_classes, find_images, match_classes
from ..errors import SetupError
from .batches import batches, sampler_for
from .files import check_writable


def run(args: Namespace) -> None:
    check_writable(args.output)
    if not (files := find_images(args.folder)):
        raise SetupError(f"there are no images in {args.folder}")
    sampler = sampler_for(len(files), args.settings)
    model, found = sampler.model, find_classes(args.folder)
    labels = None if args.unlabelled or not found.files else match_classes(found, model.labels, model.aliases)
    if labels is not None and (loose := [file for file in files if file.parent == args.folder]):
        raise SetupError(f"{loose[0]} is in no class folder; move it into one, or pass --unlabelled")

    logits, done = torch.empty(len(files), sampler.passes, len(model.labels)), 0
    for pixels in batches(files, sampler):
        logits[done : done + len(pixels)] = sampler(pixels).logits
        done += len(pixels)
    known = {"fingerprint": sampler.fingerprint, "class_names": model.labels}
    data = UnlabelledSet(logits, **known) if labels is None else ValidationSet(logits, torch.tensor(labels), **known)
    write_collected(args.output, data)

    if labels is not None:
        predicted = torch.cat([chunk.softmax(-1).mean(1).argmax(-1) for chunk in logits.split(256)])
        summary = f"accuracy {(predicted == torch.tensor(labels)).double().mean():.2%}"
    elif args.unlabelled:
        summary = "no labels"
    else:
        summary = (
            f"no labels, as no folder is named after a class such as {model.labels[0]!r}: fit for `evaluate --ood` only"
        )
    print(f"Wrote {args.output}: logits {list(logits.shape)}, {summary}.")
