"""Split a multipart body into its parts as it arrives.

python-multipart's `FormParser` would do this, but it keeps a part that has no file name in memory whatever its size,
and accepts a body that is cut off before its closing boundary.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers

from .errors import RefusalError


def multipart_boundary(headers: Headers) -> bytes | None:
    kind, options = parse_options_header(headers.get("content-type"))
    return options.get(b"boundary") if kind.lower() == b"multipart/form-data" else None


@dataclass
class Part:
    file: IO[bytes]
    name: str = ""
    filename: str = ""

    def read(self) -> bytes:
        self.file.seek(0)
        return self.file.read()


def split_parts(body: bytes, boundary: bytes, most: int) -> list[Part]:
    """The parts of a body that is already in memory."""
    splitter = PartSplitter(boundary, io.BytesIO, most)
    splitter.write(body)
    return splitter.finish()


class PartSplitter:
    """Writes each part of a multipart body, as it arrives, to a file from `open_file`."""

    def __init__(self, boundary: bytes, open_file: Callable[[], IO[bytes]], most: int) -> None:
        self._open_file, self._most = open_file, most
        self._parts: list[Part] = []
        self._header = bytearray()
        self._ended = False
        callbacks: Any = {
            "on_part_begin": self._begin,
            "on_header_value": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_data": lambda data, start, end: self._parts[-1].file.write(data[start:end]),
            "on_end": self._end,
        }
        try:
            self._parser = MultipartParser(boundary, callbacks)
        except FormParserError as error:
            raise _malformed(error) from None

    def write(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(error) from None

    def finish(self) -> list[Part]:
        if not self._ended:
            raise _malformed("it ends before its closing boundary")
        del self._parser  # It refers back to us, and the cycle would keep the files until the next collection.
        return self._parts

    def _begin(self) -> None:
        if len(self._parts) == self._most:
            raise RefusalError(413, f"the body has more than the limit of {self._most} parts; send fewer at once")
        self._parts.append(Part(self._open_file()))

    def _end_header(self) -> None:
        kind, options = parse_options_header(bytes(self._header))
        self._header.clear()
        if kind == b"form-data":
            part = self._parts[-1]
            part.name, part.filename = (
                options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")
            )

    def _end(self) -> None:
        self._ended = True


def _malformed(cause: object) -> RefusalError:
    return RefusalError(400, f"the multipart body is malformed: {cause}")
