"""Training images, decoded once into a file-backed array so that memory does not grow with the data set."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import ModelError
from ..images.folders import class_folder, find_images
from ..images.pixels import to_pixels
from ..images.preprocessing import Pixels, Preprocessing

CIFAR100 = "torchvision/cifar100"


@dataclass(frozen=True)
class TrainingSet:
    pixels: Tensor
    targets: Tensor
    classes: tuple[str, ...]
    preprocessing: Preprocessing


def load_training_set(source: str, size: int) -> TrainingSet:
    """Read class folders, or CIFAR-100's training split by name, and measure each channel's mean and deviation."""
    preprocessing = Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1), resize=size)
    if source == CIFAR100:
        from torchvision.datasets import CIFAR100 as Cifar100

        try:
            cifar = Cifar100(Path(torch.hub.get_dir()) / "datasets", train=True, download=True)
        except (OSError, RuntimeError) as error:
            raise ModelError(f"could not download CIFAR-100 ({error}); give a folder of class folders") from None
        return _gather((preprocessing(image) for image, _ in cifar), cifar.targets, cifar.classes, preprocessing)
    folders = {file: name for file in find_images(Path(source)) if (name := class_folder(file, Path(source)))}
    classes = {name: index for index, name in enumerate(sorted(set(folders.values())))}
    if len(classes) < 2:
        raise ModelError(f"{source} needs images in two or more class folders, as in {Path(source, 'CLASS', 'a.png')}")
    images = (to_pixels(file, preprocessing) for file in folders)
    return _gather(images, [classes[name] for name in folders.values()], list(classes), preprocessing)


def _gather(
    images: Iterable[Pixels], targets: Sequence[int], classes: Sequence[str], preprocessing: Preprocessing
) -> TrainingSet:
    with tempfile.TemporaryFile() as file:
        pixels = np.memmap(file, np.uint8, "w+", shape=(len(targets), *preprocessing.shape))
    total, squares = np.zeros(3), np.zeros(3)
    for index, image in enumerate(tqdm(images, "reading", len(targets), unit="image", disable=None)):
        pixels[index] = image
        values = image.reshape(-1, 3) / 255
        total += values.mean(0)
        squares += np.square(values).mean(0)
    mean = total / len(targets)
    std = np.sqrt(np.maximum(squares / len(targets) - mean**2, 1e-6))
    preprocessing = replace(preprocessing, mean=tuple(mean.round(5).tolist()), std=tuple(std.round(5).tolist()))
    return TrainingSet(torch.from_numpy(pixels), torch.tensor(targets), tuple(classes), preprocessing)
