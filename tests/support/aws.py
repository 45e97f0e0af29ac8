"""Puts the rules of AWS in front of the tests' S3 server, which has neither regions nor
directory buckets. They are those of botocore's S3 model and of its redirect handling."""

import http.client
import http.server
import re
import threading
import time
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from tests.support.s3 import WRITER

REGION, DIRECTORY_BUCKET = "eu-west-1", "tests--euw1-az1--x-s3"
SESSION = (
    "<CreateSessionResult><Credentials><AccessKeyId>session</AccessKeyId>"
    "<SecretAccessKey>secret</SecretAccessKey><SessionToken>token</SessionToken>"
    "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
)


class Aws(http.server.ThreadingHTTPServer):
    """Both `tests` and DIRECTORY_BUCKET are in REGION, and are the server's bucket `tests`.

    `served` and `refused` hold the requests. `throttle(seconds, part)` answers SlowDown from the
    first request whose line has `part` in it.
    """

    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.backend, self.endpoint = server.port, f"http://127.0.0.1:{self.server_port}"
        self.served, self.refused = [], []
        self.throttle(0, "")
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def throttle(self, seconds, part):
        self._seconds, self._part, self._until = seconds, part, None

    def is_throttling(self, line):
        if self._until is None and self._part in line:
            self._until = time.monotonic() + self._seconds
        return self._until is not None and time.monotonic() < self._until

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url, line = urlsplit(self.path), f"{self.command} {self.path}"
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self._refusal(line, url.path, query):
            status, code = refusal
            self.server.refused.append((code, line))
            error = f"<Error><Code>{code}</Code><Region>{REGION}</Region></Error>"
            self._answer(status, {"x-amz-bucket-region": REGION}, error.encode())
        elif "session" in query:
            self._answer(200, {}, SESSION.encode())
        else:
            self.server.served.append(line)
            self._forward(url.path.replace(DIRECTORY_BUCKET, "tests"), query, body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _refusal(self, line, path, query):
        credential = query.get("X-Amz-Credential") or self.headers["Authorization"]
        region, service = re.search(r"/\d{8}/(.*?)/(.*?)/", credential).groups()
        directory = path.startswith(f"/{DIRECTORY_BUCKET}")
        if self.server.is_throttling(line):
            return 503, "SlowDown"
        if region != REGION or service != ("s3express" if directory else "s3"):
            presigned = "X-Amz-Credential" in query
            return 400, f"Authorization{'QueryParametersError' if presigned else 'HeaderMalformed'}"
        if directory and "Content-MD5" in self.headers:
            return 501, "NotImplemented"
        if directory and not (query.get("prefix") or "/").endswith("/"):
            return 400, "InvalidRequest"
        return None

    def _forward(self, path, query, body):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        kept = {name: value for name, value in query.items() if not name.startswith("X-Amz-")}
        target = f"{path}?{urlencode(kept, quote_via=quote)}".rstrip("?")
        wanted = ("Range", "Content-MD5", "x-amz-checksum-crc32")
        headers = {name: self.headers[name] for name in wanted if name in self.headers}
        host = f"127.0.0.1:{self.server.backend}"
        request = AWSRequest(self.command, f"http://{host}{target}", headers, body)
        S3SigV4Auth(Credentials(*WRITER.values()), "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection(host, timeout=60)
        try:
            connection.request(self.command, target, body, dict(request.headers))
            response = connection.getresponse()
            names = ("ETag", "Content-Range", "Last-Modified", "Content-Length")
            headers = {name: response.headers[name] for name in names if name in response.headers}
            self._answer(
                response.status, {**headers, "x-amz-bucket-region": REGION}, response.read()
            )
        finally:
            connection.close()

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
