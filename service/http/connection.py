"""Uvicorn's HTTP connection, mended in two ways: a stalled client is cut off, and an offer to upgrade is declined."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

PATIENCE_SECONDS = 30.0
"""How long a client may keep us waiting, for its request or for reading its answer."""


class Connection(HttpToolsProtocol):
    _awaiting_request: asyncio.TimerHandle | None = None
    _awaiting_reader: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request(PATIENCE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._awaiting_request, self._awaiting_reader)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if not self.pipeline:  # Uvicorn's own keep-alive timer stops at the first byte of a request.
            self._await_request(self.timeout_keep_alive + PATIENCE_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._awaiting_reader = self.loop.call_later(PATIENCE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._awaiting_reader)
        super().resume_writing()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            _cancel(self._awaiting_request)
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        """After `Upgrade: h2c` the parser would skip the body, so such a request is parsed again without the offer."""
        self._unset_keepalive_if_required()
        while data and not self.transport.is_closing():
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self.send_400_response("This is not a proxy.")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        headers = (b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%s %s HTTP/%s\r\n%s\r\n" % (self.parser.get_method(), self.url, version, b"".join(headers))

    def _await_request(self, seconds: float) -> None:
        _cancel(self._awaiting_request)
        self._awaiting_request = self.loop.call_later(seconds, self.transport.abort)


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in timers:
        if timer:
            timer.cancel()
