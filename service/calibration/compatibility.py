"""Whether validation data or a calibration belongs to the served model. With no model, anything may."""

from dataclasses import replace

from ...calibrators import Calibration, DataError, ValidationSet
from ...calibrators.suitability import check_shape, is_shift_invariant
from ...models.sampling.sampler import Sampler
from ..served_model import ServedModel


def claim_for_model(data: ValidationSet, model: ServedModel | None) -> ValidationSet:
    """Check the data, and mark them as the model's own unless a softmax has changed their form."""
    if model is None:
        return data
    sampler = model.sampler
    check_same_source(data, sampler, "this service")
    _check_features(None if data.features is None else data.features.shape[1], model)
    if sampler.emits_log_probabilities and not data.normalised:
        raise DataError("this model ends in a log-softmax, and these logits do not; use `calibserve collect`")
    fingerprint = sampler.fingerprint if data.normalised == sampler.emits_log_probabilities else None
    return replace(data, fingerprint=fingerprint)


def stamp(calibration: Calibration, model: ServedModel | None) -> Calibration:
    """Record which model a new fit is for, so that no other can use it."""
    if model is None:
        return calibration
    identity = {"fingerprint": model.sampler.fingerprint, "dropout_digest": model.sampler.dropout_digest}
    return calibration.model_copy(update=identity)


def accept_file(calibration: Calibration, model: ServedModel | None) -> Calibration:
    """Check a fitted file, and record the dropout that it is now used with, so that a later change is noticed."""
    check_calibration(calibration, model)
    return calibration.model_copy(update={"dropout_digest": model.sampler.dropout_digest}) if model else calibration


def check_calibration(calibration: Calibration, model: ServedModel | None) -> None:
    if calibration.method == "none":
        raise DataError("this calibration has method none, so it holds no fit")
    if model is None:
        return
    check_same_source(calibration, model.sampler, "this service")
    _check_features(calibration.novelty.feature_width if calibration.novelty else None, model)
    is_invariant = all(is_shift_invariant(calibration.method, approach) for approach in calibration.maps)
    if calibration.normalised != model.sampler.emits_log_probabilities and not is_invariant:
        raise DataError(
            "only one of this model and the logits that were fitted ends in a log-softmax, so approaches 1 and 2 "
            "would be wrong; fit logits from `calibserve collect`"
        )


def check_same_source(given: ValidationSet | Calibration, source: Sampler | Calibration, source_name: str) -> None:
    """Refuse what has another shape, fingerprint or dropout than `source`, as far as both of them say."""
    assert given.passes is not None
    assert given.classes is not None
    classes = len(source.model.labels) if isinstance(source, Sampler) else source.classes
    check_shape(given.passes, given.classes, source.passes, classes, source_name)
    causes = {"fingerprint": "other weights, preprocessing or added dropout", "dropout_digest": "other dropout"}
    for key, cause in causes.items():
        if len({getattr(given, key), getattr(source, key)} - {None}) > 1:
            raise DataError(
                f"it was made with {cause} than {source_name} has; run `calibserve collect` with the model and the "
                f"options that are served"
            )


def _check_features(width: int | None, model: ServedModel) -> None:
    if width not in (None, model.feature_width):
        raise DataError(
            f"it has {width} features an image, and this model gives {model.feature_width}; use `calibserve collect`"
        )
