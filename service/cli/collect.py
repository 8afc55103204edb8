"""`calibserve collect`: run a model on a set of images, and save what it gives."""

import sys
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...calibrators.files.validation import write_collected
from ...calibrators.validation_set import UnlabelledSet, ValidationSet
from ...models.sampling.sampler import Sampler
from ..errors import SetupError
from ..served_model import load_sampler
from .batches import read_batches
from .image_sets import ImageSet, find_image_set
from .labelling import choose_labels, possible_labels, why_unlabelled
from .outputs import check_writable


def run(args: Namespace) -> None:
    check_writable(args.output, args.folder)
    images = find_image_set(args.folder)
    sampler = load_sampler(args.settings, len(images.files))
    if not args.unlabelled and (possible_labels(images, sampler.model) or _is_labelled_manifest(images)):
        labelled = sample_set(images, sampler)
        data: UnlabelledSet = labelled
        summary = f"accuracy {(_predicted(labelled) == labelled.labels).double().mean():.2%}"
    else:
        data = sample_unlabelled(images, sampler)
        why = f", as {why_unlabelled(images, sampler.model)}, so it is of use only to `evaluate --ood`"
        summary = "no labels" if args.unlabelled else f"no labels{why}"
    write_collected(args.output, data)
    print(f"Wrote {args.output}: logits {list(data.logits.shape)}, {summary}.")
    if left_out := set(map(str, images.files)).difference(data.files or ()):
        print(f"Left out {len(left_out):,} file(s) that could not be read, such as {min(left_out)!r}.")


def sample_set(images: ImageSet, sampler: Sampler) -> ValidationSet:
    """Run the model on labelled images. A file that cannot be read is named on standard error and left out."""
    if not (possible := possible_labels(images, sampler.model)):
        raise SetupError(f"the images have no labels, as {why_unlabelled(images, sampler.model)}")
    data, rows = _sample(images, sampler)
    labels = choose_labels({order: labels[rows] for order, labels in possible.items()}, _predicted(data))
    return ValidationSet(labels=labels, **vars(data))


def sample_unlabelled(images: ImageSet, sampler: Sampler) -> UnlabelledSet:
    return _sample(images, sampler)[0]


def _sample(images: ImageSet, sampler: Sampler) -> tuple[UnlabelledSet, list[int]]:
    """The model's outputs, and the position in `images` of each file that could be read."""
    count, model = len(images.files), sampler.model
    arrays: dict[str, Tensor] = {}
    errors: list[str | None] = []
    done = 0
    for batch in read_batches(images.files, count, model.preprocessing, sampler.threads):
        errors += batch.errors
        for file, error in zip(batch.files, batch.errors, strict=True):
            if error:
                tqdm.write(f"Left out {file}: {error}", sys.stderr)
        if not len(batch.pixels):
            continue
        outputs = sampler(batch.pixels)._asdict()
        if sampler.passes > 1:
            outputs["dropout_off"] = sampler.without_dropout(batch.pixels)
        for name, values in outputs.items():
            if name not in arrays:  # Filling one array takes half the memory of joining the batches afterwards.
                arrays[name] = torch.empty(count, *values.shape[1:])
            arrays[name][done : done + len(values)] = values
        done += len(batch.pixels)
    if not done:
        raise SetupError(f"none of the images in {images.source} could be read")
    rows = [row for row, error in enumerate(errors) if error is None]
    if not (finite := arrays["logits"][:done].sum((1, 2)).isfinite()).all():
        raise SetupError(f"the model gives NaN or infinity for {images.files[rows[int(finite.int().argmin())]]}")
    filled: dict[str, Any] = {name: values[:done] for name, values in arrays.items()}
    data = UnlabelledSet(
        **filled,
        early_features=sampler.early_features,
        dropout_digest=sampler.dropout_digest,
        normalised=sampler.emits_log_probabilities,
        fingerprint=sampler.fingerprint,
        class_names=model.labels,
        files=tuple(str(images.files[row]) for row in rows),
    )
    return data, rows


def _is_labelled_manifest(images: ImageSet) -> bool:
    """Unlike folders, a column of labels is never there by accident, so labels that do not match are an error."""
    return images.source.is_file() and any(images.names)


def _predicted(data: UnlabelledSet) -> Tensor:
    return torch.cat([chunk.softmax(-1).mean(1).argmax(-1) for chunk in data.logits.split(256)])
