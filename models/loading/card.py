"""`model.toml`: which network, which weights, and how images are prepared for it."""

import tomllib
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, ValidationError, model_validator

from ..errors import ModelError
from ..images.preprocessing import Interpolation, Preprocessing, ResizeMode

CARD_NAME = "model.toml"


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str | None = None
    architecture: str
    weights: str
    input_size: int = Field(gt=0, le=4096)
    mean: tuple[FiniteFloat, ...]
    std: tuple[PositiveFloat, ...]
    resize: int | None = None
    resize_mode: ResizeMode = "crop"
    interpolation: Interpolation = "bilinear"
    labels: str | None = None
    arguments: dict[str, Any] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.mean) not in (1, 3) or len(self.mean) != len(self.std):
            raise ValueError("mean and std both need three numbers for RGB, or one for grey")
        if max(self.mean) > 1 or max(self.std) > 2:
            raise ValueError("mean and std are for pixels scaled to [0, 1]; divide them by 255")
        if self.resize is not None and self.resize < self.input_size:
            raise ValueError("resize must be at least input_size")
        return self

    @property
    def preprocessing(self) -> Preprocessing:
        resize = self.resize or self.input_size
        return Preprocessing(self.input_size, self.mean, self.std, resize, self.resize_mode, self.interpolation)


def read_card(path: Path) -> Card:
    try:
        return Card.model_validate(tomllib.loads(_read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise ModelError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        problems = (": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) for problem in error.errors())
        raise ModelError(f"{path}: {'; '.join(problems)}") from None


def write_card(card: Card, path: Path) -> None:
    path.write_text(tomli_w.dumps(card.model_dump(exclude_none=True)), encoding="utf-8")


def read_labels(path: Path, classes: int | None = None) -> tuple[str, ...]:
    """One label a line, in class order."""
    labels = tuple(line.strip() for line in _read_text(path).splitlines() if line.strip())
    if classes not in (None, len(labels)):
        raise ModelError(
            f"{path} has {len(labels)} labels and the network has {classes} outputs; give one label a line, with no "
            f"heading"
        )
    return labels


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8") from None
