"""Stream a validation upload to disk."""

import asyncio
import errno
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import IO

from starlette.requests import Request

from .errors import RefusalError
from .multipart import Part, PartSplitter, multipart_boundary
from .request_body import chunks, is_compressed

_WRITE_BYTES = 2**22


@asynccontextmanager
async def received(request: Request, limit: int) -> AsyncIterator[tuple[IO[bytes], IO[bytes] | None]]:
    """The upload, and its labels if they came apart. The files have no names, so `kill -9` leaves nothing behind."""
    if is_compressed(request.headers):
        raise RefusalError(415, "send the file with no Content-Encoding; np.savez_compressed makes it small")
    with ExitStack() as files:

        def open_file() -> IO[bytes]:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            files.callback(file.raw.close)  # A plain close would flush, and fail again on a full disk.
            return file

        try:
            if boundary := multipart_boundary(request.headers):
                splitter = PartSplitter(boundary, open_file, most=2)
                await _copy(request, limit, splitter.write)
                parts = splitter.finish()
            else:
                parts = [Part(open_file())]
                await _copy(request, limit, parts[0].file.write)
            for part in parts:
                part.file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RefusalError(507, "there is no disk space for the upload; free some in TMPDIR, then retry") from None
        yield _by_role(parts)


async def _copy(request: Request, limit: int, write: Callable[[bytes], object]) -> None:
    pending: list[bytes] = []
    size = 0
    async for chunk in chunks(request, limit):
        pending.append(chunk)
        if (size := size + len(chunk)) >= _WRITE_BYTES:
            await asyncio.to_thread(write, b"".join(pending))
            pending, size = [], 0
    await asyncio.to_thread(write, b"".join(pending))


def _by_role(parts: list[Part]) -> tuple[IO[bytes], IO[bytes] | None]:
    if len(parts) == 1:
        return parts[0].file, None
    named = {part.name: part.file for part in parts}
    if named.keys() != {"logits", "labels"}:
        raise RefusalError(422, "send one file, or two parts named `logits` and `labels`; options go in the query")
    return named["logits"], named["labels"]
