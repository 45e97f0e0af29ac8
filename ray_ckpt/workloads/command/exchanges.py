"""Follows a relayed connection, to tell whether a request is in flight on it."""

from collections import deque

import httptools

_NOT_HTTP = (httptools.HttpParserError, httptools.HttpParserUpgrade)
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class Exchanges:
    """A connection that is not plain HTTP/1, such as TLS or a WebSocket, never counts as idle."""

    def __init__(self) -> None:
        self._requests = _Requests()
        self._responses = _Responses(self._requests.unanswered)
        self.is_http = True

    @property
    def is_idle(self) -> bool:
        return self.is_http and not (self._requests.is_partial or self._requests.unanswered)

    def saw(self, data: memoryview, from_server: bool) -> None:
        if self.is_http:
            try:
                if from_server:
                    self._responses.parser.feed_data(data)
                else:
                    self._requests.feed(data)
            except _NOT_HTTP:
                self.is_http = False


class _Requests:
    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self.unanswered: deque[bytes] = deque()  # the method of each request with no response
        self.is_partial = False  # whether a request has begun and is not complete
        self._framing = b""  # the latest request's headers that say where its body ends

    def feed(self, data: memoryview) -> None:
        """A request may offer another protocol, as Java's client does, and the server may decline.

        The parser stops at such an offer, and skips the body. So a new parser gets the request
        without the offer. If the server does switch, the parser of the responses says so.
        """
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if self.unanswered[-1] == b"CONNECT":
                    raise
                data = data[offer.args[0] :]
            head = b"%b / HTTP/1.1\r\n%b\r\n" % (self.unanswered.pop(), self._framing)
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(head)

    def on_message_begin(self) -> None:
        self.is_partial = True
        self._framing = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in _FRAMING_HEADERS:
            self._framing += b"%b: %b\r\n" % (name, value)

    def on_headers_complete(self) -> None:
        self.unanswered.append(self._parser.get_method())

    def on_message_complete(self) -> None:
        self.is_partial = False


class _Responses:
    def __init__(self, unanswered: deque[bytes]) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self._unanswered = unanswered
        self._is_final = False

    def on_headers_complete(self) -> None:
        self._is_final = self.parser.get_status_code() >= 200
        if self._is_final and self._unanswered[0] == b"HEAD":
            # A response to HEAD has no body, but the parser would wait for one. So replace it.
            self.on_message_complete()
            self.parser = httptools.HttpResponseParser(self)

    def on_message_complete(self) -> None:
        if self._is_final:
            self._is_final = False
            self._unanswered.popleft()
