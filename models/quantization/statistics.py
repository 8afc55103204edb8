"""The file that makes a model folder an int8 model. It names the layers to round, and describes their inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from ..errors import ModelError


class InputStatistics(BaseModel):
    """What a layer's input looked like on real images."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    limit: float = Field(ge=1e-30, le=1e30)
    """The input is rounded to bytes that cover 0 to `limit`, or `-limit` to `limit` if it is signed."""
    signed: bool
    means: tuple[FiniteFloat, ...]
    """Each channel's mean."""


Quantization: TypeAlias = Mapping[str, InputStatistics]
"""The layers to round, by the names of their weights."""


class _File(BaseModel):
    format: Literal[1]
    layers: dict[str, InputStatistics] = Field(min_length=1)


def write_quantization(layers: Quantization, path: Path) -> None:
    path.write_text(_File(format=1, layers=dict(layers)).model_dump_json(), encoding="utf-8")


def read_quantization(path: Path) -> Quantization:
    try:
        return _File.model_validate_json(path.read_bytes()).layers
    except ValidationError:
        raise ModelError(f"{path} is damaged or from a later version; run `calibserve quantize` again") from None
