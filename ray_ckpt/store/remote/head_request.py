"""A presigned HEAD request, which tells whether a file exists without importing an S3 client.

A restore from the node cache sends one. It is written to a socket directly, because importing
http.client takes longer than the request.
"""

import os

import msgspec


class HeadRequest(msgspec.Struct, frozen=True):
    host: str
    port: int
    uses_tls: bool
    message: bytes

    @classmethod
    def for_url(cls, url: str) -> "HeadRequest":
        from urllib.parse import urlsplit

        parts = urlsplit(url)
        uses_tls = parts.scheme == "https"
        target = f"{parts.path}?{parts.query}".rstrip("?")
        message = f"HEAD {target} HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: close\r\n\r\n"
        port = parts.port or (443 if uses_tls else 80)
        return cls(parts.hostname or "", port, uses_tls, message.encode())

    def finds_file(self, timeout: float) -> bool:
        """Whether the server answers 200. Raises TimeoutError if it stays silent.

        False does not prove that the file is gone: the signature may have expired.
        """
        try:
            return self._status_line(timeout).split()[1:2] == [b"200"]
        except TimeoutError:
            raise
        except OSError:
            return False

    def _status_line(self, timeout: float) -> bytes:
        import socket

        connection = socket.create_connection((self.host, self.port), timeout)
        try:
            if self.uses_tls:
                import ssl

                context = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
                connection = context.wrap_socket(connection, server_hostname=self.host)
            connection.sendall(self.message)
            with connection.makefile("rb") as response:
                return response.readline(256)
        finally:
            connection.close()
