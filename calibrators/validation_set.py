"""Labelled logits, checked and ready to fit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .files.checks import Array, as_labels, as_logits


@dataclass(frozen=True)
class ValidationSet:
    logits: Tensor
    """float32 [N, L, C]"""
    labels: Tensor
    normalised: bool = False
    """Whether the logits are log-probabilities."""
    fingerprint: str | None = None
    """The model that is known to emit logits of just this form."""

    @classmethod
    def of(cls, logits: Array, labels: Array, class_names: Sequence[str] | None = None) -> Self:
        values, normalised = as_logits(logits)
        numbers = as_labels(labels, values.shape[2], class_names)
        if len(numbers) != len(values):
            raise DataError(f"there are {len(numbers)} labels for {len(values)} rows of logits")
        return cls(values, numbers.to(values.device), normalised)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def passes(self) -> int:
        return self.logits.shape[1]

    @property
    def classes(self) -> int:
        return self.logits.shape[2]

    @property
    def lost_offsets(self) -> bool:
        """Whether a softmax has removed what the model's own logits have. Only shift-invariant fits then carry over."""
        return self.normalised and self.fingerprint is None

    def digest(self) -> str:
        digest = hashlib.sha256(self.logits.cpu().contiguous().numpy().data)
        digest.update(self.labels.cpu().numpy().data)
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> Self:
        return replace(self, logits=self.logits.to(device), labels=self.labels.to(device))

    def split(self, seed: int) -> tuple[Self, Self]:
        """Four fifths of the rows to fit on, and a fifth to test on."""
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(self))).to(self.logits.device)
        test, fit = (
            replace(self, logits=self.logits.index_select(0, rows), labels=self.labels[rows])
            for rows in order.tensor_split([len(self) // 5])
        )
        return fit, test
