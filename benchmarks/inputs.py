"""The request bodies that the benchmarks send."""

import base64
import io
import json
from functools import cache

import numpy as np
from harness import real_images
from PIL import Image


@cache
def pngs():
    return [file.read_bytes() for file in sorted((real_images() / "cifar100-test").glob("*/09[0-2].png"))[:256]]


def saved(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def photograph(kind, **options):
    """12 megapixels, with the grain that makes a camera's files as large as they are."""
    smooth = np.asarray(Image.open(io.BytesIO(pngs()[0])).resize((4000, 3000), Image.Resampling.BICUBIC), np.int16)
    grain = np.random.default_rng(0).integers(-8, 9, (3000, 4000, 1), np.int16)
    return saved(Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save, kind, **options)


def as_request(image):
    return json.dumps({"images": [base64.b64encode(image).decode()]}).encode()
