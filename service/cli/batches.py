"""Image files as batches of pixels, for the commands that run the sampler."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...models.images.folders import read_image
from ...models.images.preprocessing import Pixels
from ...models.sampling.sampler import Sampler
from ..settings import SamplerSettings
from ..wiring import build_sampler

_BATCH = 64
# Below these many images, preparing the next faster engine takes longer than it saves.
_WORTH_A_PLAN, _WORTH_CONVERTING = 5, 200


def sampler_for(count: int, settings: SamplerSettings) -> Sampler:
    if settings.engine == "auto" and count < _WORTH_CONVERTING:
        settings = settings.model_copy(update={"engine": "plain" if count < _WORTH_A_PLAN else "eager"})
    return build_sampler(settings)


def batches(files: Sequence[Path], sampler: Sampler) -> Iterator[Pixels]:
    """The next batch is decoded while the caller works on this one."""
    preprocessing = sampler.model.preprocessing
    with (
        ThreadPoolExecutor(sampler.threads) as pool,
        tqdm(total=len(files), unit="image", disable=None, delay=1) as bar,
    ):

        def start(first: int) -> Iterator[Pixels]:
            return pool.map(lambda file: read_image(file, preprocessing), files[first : first + _BATCH])

        upcoming = start(0)
        for first in range(0, len(files), _BATCH):
            pixels, upcoming = np.stack(list(upcoming)), start(first + _BATCH)
            yield pixels
            bar.update(len(pixels))
