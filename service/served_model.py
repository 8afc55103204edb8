"""The model that the service answers with. Under `--model none` there is none, and code holds `None` in its place."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from ..models.images.preprocessing import Pixels
from ..models.loading.model import load_model
from ..models.sampling.sampler import Sampler
from .errors import ModelFailureError, NoModelError, WorkerStoppedError
from .settings import SamplerSettings

NO_MODEL = "none"

_thread_pools = cache(ThreadpoolController)  # Finding them takes milliseconds.


class ServedModel:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.name, self.labels = sampler.model.name, sampler.model.labels
        self.preprocessing = sampler.model.preprocessing
        self._in_use = threading.Lock()
        self.feature_width = sampler(sampler.probe).features.shape[1]

    def sample(self, pixels: Sequence[Pixels] | Pixels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The images' logits [N, L, C] and features [N, D], known to be finite."""
        with self._in_use:
            try:
                samples = self.sampler(np.asarray(pixels))
                logits, features = samples.logits.cpu().numpy(), samples.features.cpu().numpy()
            except Exception as error:
                if self.sampler.is_healthy():
                    raise
                raise WorkerStoppedError from error
        if not (np.isfinite(logits).all() and np.isfinite(features).all()):
            raise ModelFailureError("the model gives NaN or infinity for an image; check its weights and its precision")
        return logits, features


def leave_cores_to_the_model() -> AbstractContextManager[object]:
    """Keep NumPy to one thread, from now on or for a `with` block.

    After each small matrix product its other threads would spin on the cores that the model needs, halving its speed.
    """
    limits: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


def load_sampler(settings: SamplerSettings, expected_images: int | None = None) -> Sampler:
    if settings.model == NO_MODEL:
        raise NoModelError
    return Sampler(load_model(settings.model), settings, expected_images=expected_images)
