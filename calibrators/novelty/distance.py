"""How far rows lie from a cloud of validation rows, measured in a way that takes little time and space to keep."""

from functools import cached_property
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from ..packed import PackedArray
from ..summaries import evenly_spaced

Floats: TypeAlias = NDArray[np.floating[Any]]

# The most numbers that each of a distance's arrays may hold. They bound its size, and its time for one row.
_BASIS_NUMBERS = 2**18
_ROW_NUMBERS = 2**18
_CLASS_MEAN_NUMBERS = 2**17

_ROW_AXES = 64
_CLASS_MEAN_AXES = 256
_NEIGHBOURS = 5
# This share of the average variance is added in every direction. Without it, rounding errors would count as novelty
# along the directions in which the validation rows hardly vary.
_SHRINKAGE = 0.01


class Distance(BaseModel):
    """The mean squared distance to the nearest points.

    A row is projected onto a few axes, each with its own weight. What the axes leave out counts as one more coordinate.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    centre: PackedArray
    """[D]"""
    basis: PackedArray
    """[D, K], with orthonormal columns."""
    weights: PackedArray
    """[K]"""
    remainder_weight: Annotated[FiniteFloat, Field(ge=0)]
    points: PackedArray
    """[M, K], already projected and weighted."""
    neighbours: Annotated[int, Field(ge=1)]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        width, axes, count = self.centre.size, self.weights.size, self.points.size // max(1, self.weights.size)
        shapes = self.centre.shape, self.basis.shape, self.weights.shape, self.points.shape
        if shapes != ((width,), (width, axes), (axes,), (count, axes)) or count < self.neighbours:
            raise ValueError("the shapes of a distance's arrays do not agree")
        return self

    def __call__(self, rows: Floats) -> Floats:
        basis, doubled_points, point_squares = self._in_float32
        centred = rows - self.centre
        projected = centred @ basis
        remainder = np.maximum(_squares(centred) - _squares(projected), 0)
        projected *= self.weights
        partial_squares = point_squares - projected @ doubled_points
        partial_squares.partition(self.neighbours - 1)
        own_squares = _squares(projected) + self.remainder_weight**2 * remainder
        squares: Floats = own_squares + partial_squares[:, : self.neighbours].sum(1) / self.neighbours
        return squares

    @cached_property
    def _in_float32(self) -> tuple[Floats, Floats, Floats]:
        """The large arrays are stored in float16, which NumPy multiplies slowly."""
        points = self.points.astype(np.float32)
        return self.basis.astype(np.float32), np.ascontiguousarray(2 * points.T), _squares(points)


def distance_to_rows(rows: Floats) -> Distance:
    """The Euclidean distance to the nearest few of these rows."""
    centre = rows.mean(0)
    centred = rows - centre
    basis = _principal_axes(centred, _ROW_AXES)
    points = (evenly_spaced(centred, _ROW_NUMBERS // _ROW_AXES) @ basis).astype(np.float16)
    return Distance(
        centre=centre,
        basis=basis.astype(np.float16),
        weights=np.ones(basis.shape[1], np.float32),
        remainder_weight=1,
        points=points,
        neighbours=min(_NEIGHBOURS, len(points)),
    )


def distance_to_class_means(rows: Floats, classes: NDArray[np.integer[Any]]) -> Distance:
    """The Mahalanobis distance to the nearest class mean, under one covariance that all classes share.

    Where every class has a single row, only the shrinkage is left, and this is the distance to the nearest row.
    """
    centre = rows.mean(0)
    centred = rows - centre
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    basis = _principal_axes(centred, min(_CLASS_MEAN_AXES, _CLASS_MEAN_NUMBERS // len(counts)))
    projected = centred @ basis
    means = np.add.reduceat(projected[classes.argsort()], counts.cumsum() - counts) / counts[:, None]
    within = projected - means[classes]
    spare_rows = len(rows) - len(counts)
    variances, rotation = np.linalg.eigh(within.T @ within / max(1, spare_rows))

    width, axes = basis.shape
    total = float(_squares(centred).mean())
    remainder = max(total - float(_squares(projected).mean()), 0)
    # With few rows for its size, a covariance is mostly chance, so it is shrunk further.
    floor = max((_SHRINKAGE + (axes / (axes + spare_rows)) ** 2) * total / width, 1e-6)
    weights = (variances.clip(0) + floor) ** -0.5
    remainder_weight = (remainder / (width - axes) + floor) ** -0.5 if axes < width else 0
    # The unit is the rows' own spread. Fits to different rows then give distances on one scale, which can be pooled.
    unit = max(float(_squares(projected @ rotation * weights).mean()) + remainder_weight**2 * remainder, 1) ** 0.5
    return Distance(
        centre=centre,
        basis=(basis @ rotation).astype(np.float16),
        weights=(weights / unit).astype(np.float32),
        remainder_weight=remainder_weight / unit,
        points=(means @ rotation * weights / unit).astype(np.float16),
        neighbours=1,
    )


def _principal_axes(centred: Floats, most: int) -> Floats:
    """Orthonormal columns that span nearly the directions of most variance, by a few rounds of subspace iteration."""
    count, width = centred.shape
    axes = max(1, min(most, width, _BASIS_NUMBERS // width, count // 2))
    basis: Floats = np.random.default_rng(0).standard_normal((width, axes), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
    return basis


def _squares(rows: Floats) -> Floats:
    squares: Floats = np.vecdot(rows, rows)
    return squares
