"""`model.toml`: which network, which weights, and how images are prepared for it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, ValidationError, model_validator

from ..errors import ModelError
from ..images.preprocessing import ChannelOrder, CropRounding, Interpolation, Preprocessing, ResizeMode, as_size, sides
from .weight_files import refuse_exported_model

CARD_NAME = "model.toml"

_Side: TypeAlias = Annotated[int, Field(gt=0, le=4096)]


class Card(BaseModel):
    """docs/own-model.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str | None = None
    architecture: str
    weights: str | None = None
    weights_key: str | None = None
    quantization: str | None = None
    output: int | str | None = None
    input_size: _Side | tuple[_Side, _Side]
    mean: tuple[FiniteFloat, ...]
    std: tuple[PositiveFloat, ...]
    resize: _Side | tuple[_Side, _Side] | None = None
    resize_mode: ResizeMode = "crop"
    borders: bool = False
    interpolation: Interpolation = "bilinear"
    crop_rounding: CropRounding = "even"
    channel_order: ChannelOrder = "RGB"
    labels: str | None = None
    arguments: dict[str, Any] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.mean) not in (1, 3) or len(self.mean) != len(self.std):
            raise ValueError("mean and std both need three numbers for RGB, or one for grey")
        if max(self.mean) > 1 or max(self.std) > 2:
            raise ValueError("mean and std are for pixels scaled to [0, 1]; divide them by 255")
        if self.preprocessing.shrinks_inside and not self.borders:
            raise ValueError("resize must be at least input_size, unless you ask for `borders = true`")
        if self.weights_key is not None and self.weights is None:
            raise ValueError("weights_key needs `weights`")
        return self

    @property
    def preprocessing(self) -> Preprocessing:
        size, resize = (as_size(*sides(each)) for each in (self.input_size, self.resize or self.input_size))
        return Preprocessing(
            size,
            self.mean,
            self.std,
            resize,
            self.resize_mode,
            self.interpolation,
            self.crop_rounding,
            self.channel_order,
        )


def preprocessing_keys(preprocessing: Preprocessing) -> dict[str, Any]:
    """The keys of a card that prepares images in this way."""
    keys = dict(vars(preprocessing))
    return {
        "input_size": keys.pop("size"),
        "resize_mode": keys.pop("mode"),
        "borders": preprocessing.shrinks_inside,
        **keys,
    }


def read_card(path: Path) -> Card:
    try:
        keys = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ModelError(f"{path} is not valid TOML: {error}") from None
    for key in ("weights", "architecture"):  # Nothing else about the card matters if it names an exported model.
        refuse_exported_model(path.parent / str(keys.get(key, "")))
    try:
        return Card.model_validate(keys)
    except ValidationError as error:
        problems = (": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) for problem in error.errors())
        raise ModelError(f"{path}: {'; '.join(problems)}") from None


def write_card(card: Card, path: Path) -> None:
    path.write_text(tomli_w.dumps(card.model_dump(exclude_defaults=True)), encoding="utf-8")


def read_labels(path: Path) -> tuple[str, ...]:
    """One label a line, in class order."""
    if not (labels := tuple(line.strip() for line in _read_text(path).splitlines() if line.strip())):
        raise ModelError(f"{path} is empty; give one label a line, in class order")
    return labels


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8") from None
