"""What a model gave for a set of images, checked and ready to fit or evaluate on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .files.checks import Array, as_labels, as_logits, as_rows


@dataclass(frozen=True)
class UnlabelledSet:
    """A model's outputs for N images. Only the logits are always present; `collect` saves the rest."""

    logits: Tensor
    """float32 [N, L, C], for L dropout passes and C classes."""
    _: KW_ONLY
    normalised: bool = False
    """Whether the logits are log-probabilities."""
    fingerprint: str | None = None
    """The fingerprint of the model, if that model is known to return logits of exactly this form."""
    features: Tensor | None = None
    """float32 [N, D]: the early layers' features, followed by the last layer's."""
    early_features: int = 0
    """How many columns of `features` come from the early layers."""
    dropout_digest: str | None = None
    """Identifies the dropout that the passes were sampled with."""
    dropout_off: Tensor | None = None
    """float32 [N, C]: the logits of one pass with dropout switched off."""
    class_names: tuple[str, ...] | None = None
    files: tuple[str, ...] | None = None
    """The image file of each row."""

    def __post_init__(self) -> None:
        for name in ("labels", "features", "dropout_off", "files"):
            if (rows := getattr(self, name, None)) is not None and len(rows) != len(self):
                raise DataError(f"there are {len(rows)} {name} for {len(self)} rows of logits")
        if self.features is not None and not 0 <= self.early_features <= self.features.shape[1]:
            raise DataError(f"early_features is {self.early_features}, and there are {self.features.shape[1]} features")
        if self.dropout_off is not None and self.dropout_off.shape[1] != self.classes:
            raise DataError(f"dropout_off has {self.dropout_off.shape[1]} classes, and the logits have {self.classes}")

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def passes(self) -> int:
        return self.logits.shape[1]

    @property
    def classes(self) -> int:
        return self.logits.shape[2]

    def check_comparable(self, other: "UnlabelledSet") -> None:
        """Refuse outputs whose scores would differ from `other`'s for a reason besides the images."""
        for name, what in {"fingerprint": "another model", "dropout_digest": "other dropout"}.items():
            if len({getattr(self, name), getattr(other, name)} - {None}) > 1:
                raise DataError(f"these logits are from {what} than the validation set's")
        if self.classes != other.classes:
            raise DataError(f"these logits have {self.classes} classes, and the validation set has {other.classes}")
        if (self.passes > 1) != (other.passes > 1) or self.normalised != other.normalised:
            raise DataError("only one of these logits and the validation set's has several passes, or had a softmax")

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **self._map_tensors(lambda tensor: tensor.to(device)))

    def take(self, rows: Tensor) -> Self:
        """The rows with these indices, in this order."""
        files = None if self.files is None else tuple(self.files[row] for row in rows.tolist())
        tensors = self._map_tensors(lambda tensor: tensor.index_select(0, rows.to(tensor.device)))
        return replace(self, files=files, **tensors)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class ValidationSet(UnlabelledSet):
    """A model's outputs for N images, with each image's true class."""

    labels: Tensor
    """int64 [N]"""

    @classmethod
    def of(
        cls,
        logits: Array,
        labels: Array,
        class_names: Sequence[str] | None = None,
        *,
        features: Array | None = None,
        early_features: int = 0,
    ) -> Self:
        """Check arrays of any common type. Labels may be names if `class_names` lists the classes in order."""
        values, normalised = as_logits(logits)
        return cls(
            values,
            as_labels(labels, values.shape[2], class_names).to(values.device),
            normalised=normalised,
            features=None if features is None else as_rows(features, "features").to(values.device),
            early_features=early_features,
            class_names=tuple(class_names) if class_names else None,
        )

    @property
    def lost_offsets(self) -> bool:
        """Whether a softmax has removed each row's offset, which the model's own logits have.

        Only a fit that does not depend on the offset then holds for the model.
        """
        return self.normalised and self.fingerprint is None

    def digest(self) -> str:
        """Identifies the logits and labels. The other arrays play no part."""
        digest = hashlib.sha256(self.logits.cpu().contiguous().numpy().data)
        digest.update(self.labels.cpu().numpy().data)
        return digest.hexdigest()

    def split(self, seed: int) -> tuple[Self, Self]:
        """Four fifths of the rows to fit on, and a fifth to test on."""
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(self)))
        test, fit = order.tensor_split([len(self) // 5])
        return self.take(fit), self.take(test)
