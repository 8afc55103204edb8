"""Monte Carlo dropout: from pixels to raw logits and features, the same on every call."""

import gc
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cache

import torch
from torch import Tensor

from ..engines.candidates import list_candidates, preferred_precision
from ..engines.engine import Engine
from ..engines.plain import Plain
from ..engines.selection import Candidate, Chosen, choose_engine
from ..engines.staged import eager
from ..errors import ModelError
from ..hardware import choose_device, is_out_of_memory, usable_threads
from ..images.preprocessing import Pixels
from ..loading.classifier import Classifier, probe_images
from ..loading.model import Model
from ..quantization.statistics import read_quantization
from .dropout import REMEDIES, parse_added_dropout, prepare_for_sampling
from .features import FeatureTaps
from .graph_export import UnplannableError
from .graph_split import Plan
from .masks import Masks
from .options import SamplerOptions
from .planning import make_plan
from .samples import Samples

# The most elements in one tensor: on a CPU what stays in the cache, and on a GPU what keeps it busy.
MAX_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}
_FEWEST_ELEMENTS = 2**12
# For fewer images than this, making a plan takes longer than it saves.
_WORTH_A_PLAN = 5

log = logging.getLogger(__name__)


class Sampler:
    """Modifies the model's network in place. Call it from one thread at a time.

    A caller that will sample only a few images can say how many, and starts sooner where that changes no answer.
    """

    engine_name: str
    precision: str

    @torch.no_grad()
    def __init__(self, model: Model, options: SamplerOptions, expected_images: int | None = None) -> None:
        self.model, self.options = model, options
        self.device = _prepare_device(options)
        self.threads = options.threads or usable_threads()
        self.passes = 1 if options.no_dropout else options.passes

        rate = parse_added_dropout(options.add_dropout) if options.add_dropout else None
        self.fingerprint = model.fingerprint(rate)
        classifier = Classifier(model.network, model.preprocessing)
        self.sites = prepare_for_sampling(classifier, rate, options.no_dropout)
        self.emits_log_probabilities = classifier.emits_log_probabilities
        self.network = FeatureTaps(classifier)
        self.early_features = self.network.early_width
        self.probe = probe_images(model.preprocessing, 1)
        self.plain_because: str | None = None

        self._plain = Plain(self.network, self.sites, Masks(self.passes, options.seed, self.device))
        self._max_elements = MAX_ELEMENTS[self.device.type]
        self._chosen: Chosen | None = None
        self._single_pass: Engine | None = None
        try:
            self.network.to(self.device)
            self._plan = self._make_plan(expected_images)
            logits = self(self.probe).logits
        except Exception as error:
            if is_out_of_memory(error):
                raise ModelError(f"{self.device} has too little free memory to load this model") from error
            raise
        if not logits.isfinite().all():
            raise ModelError("the network returns NaN or infinity; check its weights, and the card's mean and std")
        if self.passes > 1 and (logits - logits[:, :1]).abs().max() <= 1e-6 * logits.abs().max():
            raise ModelError(f"the network's dropout does not reach its output, so all passes are equal; {REMEDIES}")

    def __call__(self, pixels: Pixels) -> Samples:
        """Sample uint8 images [N, H, W, channels]."""
        return self._run(lambda: self._choose().engine, pixels)

    def without_dropout(self, pixels: Pixels) -> Tensor:
        """The logits [N, C] of one pass with dropout off, on the same engine and in the same precision."""
        return self._run(self._single_pass_engine, pixels).logits[:, 0]

    @property
    def dropout_digest(self) -> str | None:
        """A digest of the sites' kinds, rates and shapes. Calibrations store it, so its recipe must not change."""
        draws = [site.draw and astuple(site.draw) for site in self.sites]
        return hashlib.sha256(json.dumps(draws).encode()).hexdigest()[:16] if draws else None

    def is_healthy(self) -> bool:
        """Whether the device still runs the network. After some CUDA errors it never will again."""
        try:
            return bool(self(self.probe).logits.isfinite().all())
        except Exception:
            log.exception("the device no longer runs the model")
            return False

    @torch.no_grad()
    def _run(self, engine: Callable[[], Engine], pixels: Pixels) -> Samples:
        """If the device runs out of memory, build the engine again with smaller chunks, and retry."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Each thread has its own current device.
        while True:
            try:
                return engine()(torch.from_numpy(pixels))
            except Exception as error:
                if not is_out_of_memory(error) or self._plan is None or self._max_elements <= _FEWEST_ELEMENTS:
                    raise
            self._max_elements //= 2
            self._chosen = self._single_pass = None
            gc.collect()
            torch.cuda.empty_cache()
            log.warning("out of memory; retrying with tensors of at most %d elements", self._max_elements)

    def _choose(self) -> Chosen:
        if self._chosen is None:
            if self._plan is None:
                plain = Candidate("plain", "float32", lambda masks: replace(self._plain, masks=masks), tolerance=0)
                self._chosen = Chosen(plain, self._plain)
            else:
                probe = cache(lambda count: torch.from_numpy(probe_images(self.model.preprocessing, count)))
                masks, limit = self._plain.masks, self._max_elements
                candidates = list_candidates(self._plan, self.device, self.options, self.threads, limit, probe(1))
                self._chosen = choose_engine(candidates, masks, eager(self._plan, masks, limit), probe)
            self.engine_name, self.precision = self._chosen.candidate.name, self._chosen.candidate.precision
        return self._chosen

    def _single_pass_engine(self) -> Engine:
        if self.passes == 1:
            return self._choose().engine
        self._single_pass = self._single_pass or self._choose().candidate.build(Masks(1, 0, self.device))
        return self._single_pass

    def _make_plan(self, expected_images: int | None) -> Plan | None:
        engine, int8_file = self.options.engine, self.model.quantization
        is_brief = expected_images is not None and expected_images < _WORTH_A_PLAN and engine == "auto"
        if is_brief and not int8_file and preferred_precision(self.device, self.options) == "float32":
            self.plain_because = "there are too few images to repay making a plan"
            return None
        try:
            if engine == "plain":
                raise UnplannableError("--engine plain asks for it")
            return make_plan(self._plain, read_quantization(int8_file) if int8_file else None)
        except UnplannableError as reason:
            if int8_file or engine == "openvino":
                needs_it = "an int8 model" if int8_file else "--engine openvino"
                raise ModelError(f"{needs_it} rules out the plain path, but {reason}") from None
            self.plain_because = str(reason)
        if engine != "plain":
            log.warning("running the model on the slower plain path: %s", self.plain_because)
        return None


def _prepare_device(options: SamplerOptions) -> torch.device:
    if options.engine == "openvino":
        if options.device not in ("auto", "cpu"):
            raise ModelError("--engine openvino is for the CPU; leave it out, or use --device cpu")
        return torch.device("cpu")
    device = choose_device(options.device)
    if device.type == "cuda":
        # TF32 keeps only ten bits, which would let a float32 answer depend visibly on its batch.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return device
