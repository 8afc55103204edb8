"""Increasing maps g that act on each logit alone, with their derivatives.

A map can be called on a tensor or a NumPy array. Its `gradient(z, g, upstream)` sums upstream·g(z) over the classes and
differentiates that by the map's parameters, so the result has one entry for each parameter where z has one for each
class. The caller passes in g = g(z), which it has already computed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor
from torch.linalg import vecdot

from .backend import A, add_scaled, like, log_sigmoid, namespace

# The values that a saved map may hold. No fit comes near these bounds, and they keep every result finite.
Positive: TypeAlias = Annotated[float, Field(gt=1e-30, le=1e30, allow_inf_nan=False)]
Logit: TypeAlias = Annotated[float, Field(ge=-1e30, le=1e30, allow_inf_nan=False)]

# Far past the knee the softplus is so flat that different logits would round to one value. Blending in this share of
# a straight line keeps them apart in float64, and changes a probability by less than float32 can show.
_LEAK = 1e-9


@dataclass(frozen=True)
class Temperature:
    """g(z) = t·z. The factor multiplies, so t < 1 softens; most libraries divide by 1/t."""

    t: Positive
    kind: Literal["temperature"] = "temperature"

    @property
    def max_slope(self) -> float:
        return self.t

    @property
    def parameter_count(self) -> int:
        return 1

    def __call__(self, z: A) -> A:
        scaled: A = z * self.t
        return scaled

    def slope(self, z: Tensor) -> Tensor:
        return torch.full_like(z, self.t)

    def gradient(self, z: Tensor, g: Tensor, upstream: Tensor) -> Tensor:
        return (upstream * z).sum(-1, keepdim=True)


@dataclass(frozen=True)
class Softplus:
    """g(z) = −(c/a)·log(1 + exp(−a(z − b))): slope c for small logits, falling to 0 past the knee b."""

    a: Positive
    b: Logit
    c: Positive
    kind: Literal["softplus"] = "softplus"

    @property
    def max_slope(self) -> float:
        return self.c

    @property
    def parameter_count(self) -> int:
        return 3

    def __call__(self, z: A) -> A:
        x = z - self.b
        x *= self.a
        bent = log_sigmoid(x)
        bent *= self.c * (1 - _LEAK) / self.a
        return add_scaled(bent, z, self.c * _LEAK)

    def slope(self, z: Tensor) -> Tensor:
        return (self.b - z).mul_(self.a).sigmoid_().mul_(self.c)

    def gradient(self, z: Tensor, g: Tensor, upstream: Tensor) -> Tensor:
        below = self.b - z
        pull = (below * self.a).sigmoid_().mul_(upstream)
        by_b, moment, by_log_c = -self.c * pull.sum(-1), self.c * vecdot(pull, below), vecdot(upstream, g)
        return torch.stack([-(moment + by_log_c) / self.a, by_b, by_log_c / self.c], dim=-1)


@dataclass(frozen=True)
class Spline:
    """Piecewise linear, with one more slope than it has knots."""

    knots: Annotated[tuple[Logit, ...], Field(min_length=1, max_length=256)]
    slopes: tuple[Positive, ...]
    kind: Literal["spline"] = "spline"

    def __post_init__(self) -> None:
        if len(self.slopes) != len(self.knots) + 1 or list(self.knots) != sorted(self.knots):
            raise ValueError("a spline needs increasing knots, and one more slope than knots")

    @property
    def max_slope(self) -> float:
        return max(self.slopes)

    @property
    def parameter_count(self) -> int:
        return len(self.slopes)

    def __call__(self, z: A) -> A:
        g: A = namespace(z).zeros_like(z)
        for slope, piece in zip(self.slopes, self._pieces(z), strict=True):
            add_scaled(g, piece, slope)
        return g

    def slope(self, z: Tensor) -> Tensor:
        return z.new_tensor(self.slopes)[torch.bucketize(z, z.new_tensor(self.knots))]

    def gradient(self, z: Tensor, g: Tensor, upstream: Tensor) -> Tensor:
        return torch.stack([piece.mul_(upstream).sum(-1) for piece in self._pieces(z)], dim=-1)

    def _pieces(self, z: A) -> Iterator[A]:
        return (z.clip(low, high) for low, high in pairwise((-math.inf, *self.knots, math.inf)))


@dataclass(frozen=True)
class Shifted:
    """g(z + wᵀz), the paper's section 3.4.2. A row moves as a whole, so it is homogenizing whenever g is."""

    inner: Softplus
    w: tuple[Logit, ...]
    kind: Literal["shifted"] = "shifted"

    @property
    def max_slope(self) -> float:
        return self.inner.max_slope

    @property
    def parameter_count(self) -> int:
        return self.inner.parameter_count + len(self.w)

    def __call__(self, z: A) -> A:
        return self.inner(self._moved(z))

    def gradient(self, z: Tensor, g: Tensor, upstream: Tensor) -> Tensor:
        by_inner = self.inner.gradient(self._moved(z), g, upstream)
        by_b = by_inner[..., 1:2]  # Raising a whole row has the same effect as lowering the knee.
        return torch.cat([by_inner, -by_b * z], dim=-1)

    def _moved(self, z: A) -> A:
        moved: A = z + (z @ like(z, self.w))[..., None]
        return moved


Map: TypeAlias = Annotated[Temperature | Softplus | Spline | Shifted, Field(discriminator="kind")]
IDENTITY = Temperature(1.0)
