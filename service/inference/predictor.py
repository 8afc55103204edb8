"""From images or logits to answers. The routes, the command line and Python users all call this one class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ...calibrators import DataError, Policy
from ...calibrators.errors import describe_problems
from ...models.images.pixels import ImageSource, to_pixels
from ...models.images.preprocessing import Pixels
from ..calibration.active_version import ActiveVersion
from ..calibration.startup import read_store
from ..calibration.versions import NO_VERSION
from ..errors import NoModelError, SetupError
from ..served_model import NO_MODEL, ServedModel, leave_cores_to_the_model, load_sampler
from ..settings import PredictSettings
from .answer import Answer, ImageAnswer, image_answers
from .options import Options, ResolvedOptions

if TYPE_CHECKING:  # Only a server has a monitor, and importing its statistics takes half a second.
    from ..monitoring.monitor import Monitor

_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Predictor:
    model: ServedModel | None
    settings: PredictSettings
    active: ActiveVersion
    monitor: "Monitor | None" = None
    """A server's record of its traffic."""

    def answer_pixels(self, pixels: Sequence[Pixels] | Pixels, options: ResolvedOptions) -> list[ImageAnswer]:
        """The whole of a prediction: sample the dropout passes, then go on as for a caller's own logits."""
        logits, features = self.require_model().sample(pixels)
        return self.answer_logits(logits, options, features)

    def answer_logits(
        self, logits: NDArray[np.float32], options: ResolvedOptions, features: NDArray[np.float32] | None = None
    ) -> list[ImageAnswer]:
        """Recalibrate, score and decide; record the result; and give each image its answer."""
        prediction = options.version.calibration.apply(logits, features, options.policy)
        audit_ids = (
            self.monitor.observe(options, logits, features, prediction) if self.monitor else [None] * len(logits)
        )
        return image_answers(prediction, self.model.labels if self.model else None, options.top_k, audit_ids)

    def resolve(self, options: Options) -> ResolvedOptions:
        settings = self.settings
        version = self.active.version if options.calibrated else NO_VERSION
        approach = version.calibration.choose(options.approach)
        max_error, coverage = options.max_error or settings.max_error, options.coverage or settings.coverage
        policy = Policy(approach, max_error, coverage, settings.ood_percentile)
        return ResolvedOptions(version, approach, policy, options.top_k)

    def wrap(self, predictions: list[ImageAnswer], options: ResolvedOptions, passes: int | None = None) -> Answer:
        """Add what gave the answers. `passes` is the model's count, unless the caller sent the logits."""
        return Answer(self.name, passes or self.require_model().sampler.passes, options.calibration_used, predictions)

    def example_answer(self) -> Answer:
        """An answer to made-up logits, which shows what fields the active version gives. Nothing records it."""
        model, options = self.require_model(), self.resolve(Options())
        logits = np.zeros((1, model.sampler.passes, len(model.labels)), np.float32)
        return self.wrap(replace(self, monitor=None).answer_logits(logits, options), options)

    def require_model(self) -> ServedModel:
        if self.model is None:
            raise NoModelError
        return self.model

    @property
    def name(self) -> str:
        return self.settings.name or (self.model.name if self.model else NO_MODEL)

    @property
    def default_policy(self) -> Policy:
        return Policy(None, self.settings.max_error, self.settings.coverage, self.settings.ood_percentile)

    @property
    def source(self) -> str:
        """A sentence that says which calibration is in use, and where it came from."""
        return self.active.describe()

    @classmethod
    def load(cls, model: str | PathLike[str] | None = None, **settings: Any) -> Self:
        """Load what `--model` would name. The keywords are the other settings of `calibserve predict`."""
        named = settings if model is None else {"model": fspath(model), **settings}
        try:
            checked = PredictSettings(**named)
        except ValidationError as error:
            raise SetupError(describe_problems(error.errors())) from None
        return cls.from_settings(checked)

    @classmethod
    def from_settings(cls, settings: PredictSettings, expected_images: int | None = None) -> Self:
        """Answer as a server with these settings would. The store is only read."""
        model = ServedModel(load_sampler(settings, expected_images))
        return cls(model, settings, ActiveVersion(read_store(settings, model), model))

    def predict(self, images: ImageSource | Iterable[ImageSource], **options: Any) -> Answer:
        """Answer one image or many: paths, encoded bytes, PIL images or uint8 arrays. The keywords are `Options`."""
        try:
            resolved = self.resolve(Options(**options))
        except ValidationError as error:
            raise DataError(describe_problems(error.errors())) from None
        is_one = images.ndim < 4 if isinstance(images, np.ndarray) else isinstance(images, str | bytes)
        many: Any = images if isinstance(images, Iterable) and not is_one else [images]
        pixels = (to_pixels(image, self.require_model().preprocessing) for image in many)
        predictions: list[ImageAnswer] = []
        with leave_cores_to_the_model():
            while batch := list(islice(pixels, _IMAGES_AT_ONCE)):
                predictions += self.answer_pixels(batch, resolved)
        return self.wrap(predictions, resolved)
