"""Follows a relayed connection, to tell whether a request is in flight on it."""

from collections import deque

import httptools

_NOT_HTTP = (httptools.HttpParserError, httptools.HttpParserUpgrade)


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
                (self._responses if from_server else self._requests).parser.feed_data(data)
            except _NOT_HTTP:
                self.is_http = False


class _Requests:
    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.unanswered: deque[bytes] = deque()  # the method of each request with no response
        self.is_partial = False  # whether a request has begun and is not complete

    def on_message_begin(self) -> None:
        self.is_partial = True

    def on_headers_complete(self) -> None:
        self.unanswered.append(self.parser.get_method())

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
