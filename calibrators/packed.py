"""NumPy arrays as fields of a saved calibration. In JSON each is a base64 string that holds a `.npy` file."""

import base64
import io
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from .errors import DataError
from .files.arrays import read_npy


def _unpack(value: object) -> NDArray[Any]:
    if isinstance(value, str):
        content = base64.b64decode(value, validate=True)
        try:
            value = read_npy(io.BytesIO(content), len(content))
        except DataError as error:
            raise ValueError(str(error)) from None
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        raise ValueError("must be an array of finite numbers")
    return value


def _pack(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


PackedArray: TypeAlias = Annotated[NDArray[Any], PlainValidator(_unpack), PlainSerializer(_pack)]
