"""Monte Carlo dropout: from pixels to raw logits [N, L, C], the same on every call."""

import gc
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.plain import Plain
from ..engines.selection import (
    CPU_WORK,
    GPU_WORK,
    Choice,
    choose_for_cpu,
    choose_for_gpu,
    seconds,
    verify_plan,
)
from ..engines.staged import Engine, eager
from ..errors import ModelError
from ..hardware import choose_device, usable_threads
from ..images.preprocessing import Pixels
from ..loading.classifier import Classifier
from ..loading.model import Model
from .dropout import REMEDIES, parse_added_dropout, prepare_for_sampling
from .graph_split import Plan, UnplannableError, make_plan
from .masks import Masks
from .options import SamplerOptions

_SMALLEST_WORK = 2**12

log = logging.getLogger(__name__)


class Samples(NamedTuple):
    logits: Tensor
    """float32 [N, L, C]"""


class Sampler:
    """Modifies the model's network in place. Call it from one thread at a time."""

    engine_name: str
    precision: str

    @torch.no_grad()
    def __init__(self, model: Model, options: SamplerOptions) -> None:
        self.model, self.options = model, options
        self.device = choose_device(options.device)
        self.threads = options.threads or usable_threads()
        self.passes = 1 if options.no_dropout else options.passes
        if self.device.type == "cuda":
            if options.engine == "onnxruntime":
                raise ModelError("--engine onnxruntime is for the CPU; leave it out, or add --device cpu")
            # TF32 keeps ten bits, which would let an answer depend on its batch.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

        rate = parse_added_dropout(options.add_dropout) if options.add_dropout else None
        self.fingerprint = model.fingerprint(rate)
        classifier = Classifier(model.network, model.preprocessing)
        self.sites = prepare_for_sampling(classifier, rate, options.no_dropout)
        self._plain = Plain(classifier.to(self.device), Masks(self.passes, options.seed, self.device), bool(self.sites))
        self._work = CPU_WORK if self.device.type == "cpu" else GPU_WORK
        self.plain_because: str | None = None
        self._plan = self._make_plan()
        self._engine: Engine | None = None

        self.probe = classifier.probe(1).cpu().numpy()
        logits = self(self.probe).logits
        if not logits.isfinite().all():
            raise ModelError("the network returns NaN or infinity; check its weights, and the card's mean and std")
        if self.passes > 1 and (logits - logits[:, :1]).abs().max() <= 1e-6 * logits.abs().max():
            raise ModelError(f"the network's dropout does not reach its output, so all passes are equal; {REMEDIES}")
        self.emits_log_probabilities = bool(logits.logsumexp(-1).abs().max() < 1e-2)

    @torch.no_grad()
    def __call__(self, pixels: Pixels) -> Samples:
        """Sample uint8 images [N, H, W, channels]. If the device runs out of memory, retry in smaller chunks."""
        while True:
            try:
                return Samples((self._engine or self._choose_engine())(torch.from_numpy(pixels)))
            except torch.OutOfMemoryError:
                if self._plan is None or self._work <= _SMALLEST_WORK:
                    raise
            self._work //= 2
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()
            log.warning("out of memory; retrying with tensors of at most %d elements", self._work)

    def is_healthy(self) -> bool:
        """Whether the device still runs the network. After some CUDA errors it never will again."""
        try:
            return bool(self(self.probe).logits.isfinite().all())
        except Exception:
            log.exception("the device no longer runs the model")
            return False

    def measure(self, budget: float = 0.04) -> tuple[int, float]:
        """The largest batch, up to 256, that takes about `budget` seconds, and the images a second that it gives."""
        size = 1
        while (
            taken := seconds(lambda pixels: self(pixels.numpy()).logits, self._batch(size))
        ) < budget / 2 and size < 256:
            size *= 2
        return size, size / taken

    def _batch(self, size: int) -> Tensor:
        return torch.from_numpy(self.probe.repeat(size, axis=0))

    def _choose_engine(self) -> Engine:
        if self._plan is None:
            choice = Choice(self._plain)
        elif self.device.type == "cpu":
            choice = choose_for_cpu(self._plan, self._plain, self._work, self.options.engine, self.threads)
        elif self.options.engine == "eager":
            choice = Choice(eager(self._plan, self._plain.masks, self._work))
        else:
            choice = choose_for_gpu(self._plan, self._plain, self._work, self.options.precision == "auto")
        self._engine, self.engine_name, self.precision = choice.engine, choice.engine.name, choice.precision
        return choice.engine

    def _make_plan(self) -> Plan | None:
        if self.options.engine == "plain":
            self.plain_because = "--engine plain asks for it"
            return None
        try:
            if other := [site.module for site in self.sites if site.draw is None]:
                raise UnplannableError(f"{other[0]} is random in a way that the plan does not know")
            plan = make_plan(self._plain.classifier, [site.draw for site in self.sites if site.draw])
            verify_plan(plan, self._plain, self._work)
        except UnplannableError as reason:
            if self.options.engine == "onnxruntime":
                raise ModelError(f"--engine onnxruntime needs a plan, and this model has none: {reason}") from None
            self.plain_because = str(reason)
            log.warning("running the model on the slower plain path: %s", reason)
            return None
        return plan
