"""Read image files in batches, for the commands that run a model on them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ...models.errors import ImageError
from ...models.images.pixels import to_pixels
from ...models.images.preprocessing import Pixels, Preprocessing

_BATCH = 64


class Batch(NamedTuple):
    files: list[Path]
    errors: list[str | None]
    """For each file, why it could not be read, or None if it was read."""
    pixels: Pixels
    """uint8 [N, H, W, channels], for the files that were read. N may be 0."""


def read_batches(files: Iterable[Path], count: int, preprocessing: Preprocessing, threads: int) -> Iterator[Batch]:
    """Show progress through `count` files. The next batch is decoded while the caller works on this one."""
    remaining = iter(files)

    def read(file: Path) -> Pixels | str:
        try:
            return to_pixels(file, preprocessing)
        except ImageError as error:
            return str(error).removeprefix(f"{file}: ")

    with ThreadPoolExecutor(threads) as pool, tqdm(total=count, unit="image", disable=None, delay=1) as bar:

        def start() -> tuple[list[Path], Iterator[Pixels | str]]:
            names = list(islice(remaining, _BATCH))
            return names, pool.map(read, names)

        names, decoding = start()
        while names:
            results, upcoming = list(decoding), start()
            images = [each for each in results if not isinstance(each, str)]
            errors = [each if isinstance(each, str) else None for each in results]
            yield Batch(names, errors, np.array(images, np.uint8).reshape(-1, *preprocessing.shape))
            bar.update(len(names))
            names, decoding = upcoming
