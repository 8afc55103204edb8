"""Seeded logits, images and small models."""

import io
import textwrap

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

CLASSES = ("cat", "dog", "émeu", "<b>fox</b>", "gnu")

TINY = """
    from torch import nn

    def build(classes=5):
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3),
            nn.Conv2d(8, 8, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes),
        )
"""


def synthetic(rows=2000, passes=4, classes=5, t=0.6, seed=0):
    """Logits [rows, passes, classes], and labels drawn from softmax(t · their means), so the best T is near t."""
    random = np.random.default_rng(seed)
    means = 3 * random.normal(size=(rows, 1, classes)) + 1
    labels = (t * means[:, 0] + random.gumbel(size=(rows, classes))).argmax(1)
    noise = 0.5 * random.normal(size=(rows, passes, classes)) * (passes > 1)
    return (means + noise).astype(np.float32), labels


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def validation_file(**options):
    logits, labels = synthetic(**options)
    return npz(logits=logits, labels=labels)


def picture(seed=0, size=(32, 32)):
    """Smooth, and different in every corner, so that any turn or flip shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_model(folder, source=TINY, seed=0, card="", labels=CLASSES):
    """A model folder as a user would write it, with seeded weights that make its logits vary."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net.py").write_text(textwrap.dedent(source))
    namespace = {"__name__": "net"}
    exec(textwrap.dedent(source), namespace)
    torch.manual_seed(seed)
    weights = {
        name: 3 * value if value.ndim > 1 else value for name, value in namespace["build"]().state_dict().items()
    }
    save_file(weights, folder / "weights.safetensors")
    (folder / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
    (folder / "model.toml").write_text(
        'architecture = "net.py:build"\nweights = "weights.safetensors"\nlabels = "labels.txt"\n'
        f"input_size = 16\nmean = [0.5, 0.5, 0.5]\nstd = [0.25, 0.25, 0.25]\n{card}"
    )
    return folder


def write_class_folders(root, names, count):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index in range(count):
            picture(1000 * number + index).save(root / name / f"{index}.png")
    return root
