"""The data that `fit` and `evaluate` work on: files of logits, or folders of images to run the model on."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from ...calibrators.errors import DataError
from ...calibrators.files.validation import read_unlabelled_set, read_validation
from ...calibrators.validation_set import UnlabelledSet, ValidationSet
from ...models.hardware import choose_device
from ...models.loading.card import read_labels
from ...models.sampling.sampler import Sampler
from ..errors import SetupError
from ..served_model import NO_MODEL, load_sampler
from .collect import sample_set, sample_unlabelled
from .image_sets import find_image_set


def load_sets(args: Namespace, ood: Mapping[str, Path]) -> tuple[ValidationSet, dict[str, UnlabelledSet]]:
    """The validation set that `args.file` names, and the unlabelled sets in `ood`, on the chosen device.

    The model is loaded only if there is a folder to run it on, or if `--model` names one to check a file against.
    """
    folders = {path: find_image_set(path) for path in (args.file, *ood.values()) if path.is_dir()}
    needs_model = folders or getattr(args, "model", NO_MODEL) != NO_MODEL
    sampler = load_sampler(args.settings, sum(len(each.files) for each in folders.values())) if needs_model else None
    if sampler and args.file in folders:
        if args.labels or args.class_names or args.layout:
            raise SetupError("--labels, --class-names and --layout describe a file of logits, not a folder of images")
        data = sample_set(folders[args.file], sampler)
    else:
        data = _read(args, sampler)

    others = {}
    for name, path in ood.items():
        try:
            if sampler and path in folders:
                others[name] = sample_unlabelled(folders[path], sampler)
                others[name].check_comparable(data)
            else:
                others[name] = read_unlabelled_set(path, data, args.layout)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
    device = choose_device(args.settings.device)
    return data.to(device), {name: each.to(device) for name, each in others.items()}


def _read(args: Namespace, sampler: Sampler | None) -> ValidationSet:
    names = read_labels(args.class_names) if args.class_names else sampler and sampler.model.labels
    data = read_validation(args.file, args.labels, layout=args.layout, class_names=names or None)
    if sampler and data.fingerprint not in (None, sampler.fingerprint):
        raise SetupError(
            f"{args.file} was collected with another model than {sampler.model.name}; give the same --model and "
            f"--add-dropout as `collect` had"
        )
    return data
