"""The user's own HTTP requests, which warm a server up and can serve as its canary."""

import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError, NotCapturable

# A line may be just the body of a request. One of these keys then tells its endpoint.
_ENDPOINTS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
}
_NOT_OF_BODY = ("headers", "canary")  # on such a line, these keys are ours
_HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"

# Takes the method, the path, the headers and the body. Returns the answer's status and body.
Send = Callable[[str, str, dict[str, str], bytes | None], tuple[int, bytes]]


class BadAnswer(CheckpointError):
    """The server did not answer as expected. The caller puts its name before the message."""


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    method: str | None = None
    headers: dict[str, str] = {}
    body: Any = None  # a string is sent as it is, and anything else as JSON
    canary: bool | str = False  # what to compare: the whole answer, or a field such as "a.0.b"
    # OpenAI's batch files have this field. `read` sets it to the file and line, for errors.
    custom_id: Any = ""

    def run(self, send: Send) -> object:
        """Send the request, and return the part of the answer that a canary compares."""
        headers = dict(self.headers)
        text = self.body
        if text is not None and not isinstance(text, str):
            text = json.dumps(text)
            if "content-type" not in map(str.lower, headers):
                headers["Content-Type"] = "application/json"
        body = None if text is None else text.encode(errors="replace")
        method = self.method or ("GET" if body is None else "POST")
        subject = f"the request in {self.custom_id}"
        try:
            status, answer = send(method, self.url, headers, body)
        except OSError as error:
            raise BadAnswer(f"did not answer {subject}: {error.strerror or error}.") from None
        if not 200 <= status < 300:
            said = " ".join(answer[:500].decode(errors="replace").split())
            raise BadAnswer(f"answered {status} to {subject} ({said}).", fix="Correct it.")
        if not isinstance(self.canary, str):
            return answer
        try:
            value = json.loads(answer)
            for part in self.canary.split("."):
                value = value[int(part) if isinstance(value, list) else part]
        except (ValueError, LookupError, TypeError):
            raise BadAnswer(
                f'answered {subject} without the JSON field "{self.canary}".',
                fix='Name one that it has, or set "canary" to true.',
            ) from None
        return json.dumps(value, sort_keys=True)


def run_canaries(requests: list[Request], send: Send, first_answers: list[object]) -> bytes:
    """Run the canary requests, and return what must be equal after a restore.

    An empty `first_answers` is filled in. Otherwise, each answer must equal the one in there.
    """
    canaries = [request for request in requests if request.canary]
    try:
        answers = [request.run(send) for request in canaries]
    except BadAnswer as error:
        raise CheckpointError(f"it {error.problem}", fix=error.fix) from None
    if not first_answers:
        first_answers += answers
    for request, first, answer in zip(canaries, first_answers, answers, strict=True):
        if answer != first:
            raise NotCapturable(
                f"the request in {request.custom_id} got two different answers.",
                fix='Make it deterministic, or name a field with no id or time, as in "canary": '
                '"choices".',
            )
    return repr(answers).encode()


def describe(requests: list[Request]) -> bytes:
    """Return what the requests send and compare, however the file is laid out.

    The order of an object's keys counts only in a canary, since the answer could depend on it.
    """
    return "".join(
        json.dumps([it.url, it.method, it.headers, it.body, it.canary], sort_keys=not it.canary)
        for it in requests
    ).encode()


def read(
    path: str, more_endpoints: Mapping[str, str] | None = None, *, skip_unknown: bool = False
) -> list[Request]:
    """Read a warm-up file.

    `more_endpoints` has the server's own endpoints, each under a key that only its requests have.
    With `skip_unknown`, an unknown field beside "url" is a warning instead of an error.
    """
    endpoints = {**_ENDPOINTS, **(more_endpoints or {})}
    requests = []
    for line, value in _json_values(path):
        where = f"{path}, line {line}"
        if not isinstance(value, dict):
            raise ConfigError(f"{where}: a request is a JSON object, not {json.dumps(value)[:40]}.")
        if "url" not in value and "body" not in value:
            value = _with_endpoint(where, value, endpoints)
        for name in sorted(value.keys() - Request.__struct_fields__) if skip_unknown else ():
            logging.getLogger("ray_ckpt").warning("%s: skipping the unknown field %r.", where, name)
            del value[name]
        requests.append(_checked(where, value))
    if not requests:
        raise ConfigError(f"{path} contains no request.", fix="Write one JSON object on each line.")
    return requests


def _json_values(path: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with the line on which it begins. An array stands for its items."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text.", fix="Save it as UTF-8.") from None
    data = text.replace("\n\ufeff", "\n").encode()  # joined files have byte-order marks inside
    line = 1
    position = 0
    try:
        for raw in map(bytes, msgspec.json.Decoder(msgspec.Raw).decode_lines(data)):
            begin = data.index(raw, position)
            line += data.count(b"\n", position, begin)
            value = msgspec.json.decode(raw)
            yield from ((line, item) for item in (value if isinstance(value, list) else [value]))
            line += raw.count(b"\n")
            position = begin + len(raw)
    except (msgspec.DecodeError, RecursionError) as error:
        problem, _, offset = str(error).removesuffix(")").partition(" (byte ")
        problem = problem.removeprefix("JSON is malformed: ")
        line = 1 + data.rstrip().count(b"\n", 0, int(offset or len(data)))
        raise ConfigError(
            f"{path}, line {line}: not JSON ({problem}).", fix="Write one JSON object on each line."
        ) from None


def _with_endpoint(where: str, body: dict[str, Any], endpoints: dict[str, str]) -> dict[str, Any]:
    """Make a whole request of a line that has only a body, and perhaps `headers` and `canary`."""
    for key, url in endpoints.items():
        if body.get(key) is not None:
            ours: dict[str, Any] = {name: body.pop(name) for name in _NOT_OF_BODY if name in body}
            return {"url": url, "body": body, **ours}
    raise ConfigError(
        f"{where}: cannot tell which endpoint this is for.",
        fix=f"Give it one of the keys {', '.join(endpoints)}, or write "
        '{"url": "/path", "body": {...}}.',
    )


def _checked(where: str, value: dict[str, Any]) -> Request:
    try:
        request = msgspec.convert(value, Request)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{where}: {error}.",
            fix='A request has a "url", and may have "method", "headers", "body" and "canary".',
        ) from None
    if not re.fullmatch("/[!-~]*", request.url):
        raise ConfigError(f'{where}: "url" must be a path such as "/v1/completions".')
    if not re.fullmatch("[A-Za-z]+", request.method or "GET"):
        raise ConfigError(f'{where}: "method" must be a word such as "POST".')
    for name, text in request.headers.items():
        if not (re.fullmatch(_HEADER_NAME, name, re.ASCII) and re.fullmatch("[\t -~]*", text)):
            raise ConfigError(f"{where}: the header {name!r} must be one line of ASCII.")
    if request.canary == "":
        raise ConfigError(f'{where}: "canary" must be true, or a field such as "choices.0.text".')
    method = request.method and request.method.upper()
    return msgspec.structs.replace(request, method=method, custom_id=where)
