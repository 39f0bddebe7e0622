"""uvicorn's HTTP protocol, with a limit on the size of a request head and a request counter for each connection."""

import itertools
from typing import Any, override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from recbole_stgcan.http.gateway import REQUEST_COUNTER_KEY
from recbole_stgcan.http.limits import MAX_HEAD_BYTES


class HttpProtocol(HttpToolsProtocol):
    """One client connection. httptools alone would buffer a request head or trailer of any size."""

    def __init__(self, **arguments: Any) -> None:
        arguments["app_state"] = {REQUEST_COUNTER_KEY: itertools.count()}
        super().__init__(**arguments)
        self._head_byte_count = 0  # received since the start of the message or the last body chunk

    @override
    def data_received(self, data: Any) -> None:
        self._head_byte_count += len(data)
        super().data_received(data)
        if self._head_byte_count > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request head exceeds the limit of {MAX_HEAD_BYTES:,} bytes.")

    @override
    def on_message_begin(self) -> None:
        self._head_byte_count = 0
        super().on_message_begin()

    @override
    def on_body(self, body: bytes) -> None:
        self._head_byte_count = 0
        super().on_body(body)
