"""A request to the gateway: finding the model that it names, and changing that name."""

from typing import Literal
from urllib.parse import parse_qsl, urlencode

import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header

from ray_ckpt.gateway import json_fields
from ray_ckpt.gateway.proxy.request import Body, Headers, HttpRequest
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.gateway.routes import Effect, Routing


class _NamedAdapter(msgspec.Struct):
    lora_name: str


_MOST_FIELDS = 1000


class AdapterCall(msgspec.Struct, frozen=True):
    """A request that loads or unloads an adapter, kept so that it can be sent again."""

    name: str
    path: str
    body: bytes
    key: Headers  # the server's own API key, which callers send if the gateway has none

    @classmethod
    def of(cls, request: "Request") -> "AdapterCall":
        try:
            name = msgspec.json.decode(request.head, type=_NamedAdapter).lora_name
        except (ValueError, RecursionError) as error:
            message = f"The body must be JSON, with `lora_name` as text: {error}"
            raise ApiError(400, "invalid_json", message) from None
        return cls(name, request.path, request.head, request.key)

    @property
    def is_load(self) -> bool:
        return "/load_" in self.path

    def to_unload(self, name: str) -> "AdapterCall":
        """A call to the same server that unloads the adapter `name`."""
        body = msgspec.json.encode({"lora_name": name})
        return AdapterCall(name, self.path.replace("/load_", "/unload_"), body, self.key)

    def has_taken_effect(self, status: int) -> bool:
        """A refusal to unload an adapter that the server lacks counts too: the adapter is gone."""
        return 200 <= status < 300 or (not self.is_load and status in (400, 404))


class LoadedAdapters(msgspec.Struct, frozen=True):
    """The adapters that a model was given at run time. A later record has a higher version."""

    version: int
    calls: dict[str, AdapterCall]

    def after(self, call: AdapterCall, version: int) -> "LoadedAdapters":
        calls = {name: load for name, load in self.calls.items() if name != call.name}
        if call.is_load:
            calls[call.name] = call
        return LoadedAdapters(version, calls)


class Target(msgspec.Struct, frozen=True):
    """The model, and perhaps the adapter, that the name in a request stands for."""

    asked: str  # the name in the request
    model: str  # the model's name in the models file
    adapter: str | None
    routing: Routing
    loaded: LoadedAdapters


class Request(HttpRequest, kw_only=True):
    """An HTTP request or a WebSocket, with what the gateway has found out about it."""

    model: str | None = None
    # It is None if the gateway has inferred the model, as from the id of a stored response.
    model_in: Literal["json", "form", "multipart", "query"] | None = None
    model_at: int = 0  # where the name starts in a multipart body
    is_from_admin: bool = False
    is_monitoring: bool = False  # it must neither wake its model nor keep it awake
    effect: Effect = "inference"
    adapter_call: AdapterCall | None = None

    @property
    def key(self) -> Headers:
        """The header with the server's own API key. A gateway that has API keys has removed it."""
        return [header for header in self.headers if header[0] == "authorization"]

    async def find_model(self, body: Body) -> str | None:
        """Reads the body as far as needed, and returns the `model` that it or the query names.

        A multipart form is read only up to that field, so that a file after it can be streamed.
        """
        content_type = dict(self.headers).get("content-type", "").encode()
        if content_type[:19].lower() == b"multipart/form-data":
            await self._find_in_parts(body, parse_options_header(content_type)[1].get(b"boundary"))
        else:
            self.head = await body.read()
            # `curl -d` gives JSON the content type of a form.
            if b"urlencoded" in content_type.lower() and self.head.lstrip()[:1] != b"{":
                self.model = dict(_pairs(self.head)).get("model")
                self.model_in = "form"
            elif self.head:
                self.model = _model_of_json(self.head)
                self.model_in = "json"
        self.rest = None if body.at_eof() else body
        if not self.model:
            self.model = dict(_pairs(self.query.encode())).get("model")
            self.model_in = "query"
        return self.model

    def rename_model(self, name: str) -> None:
        head = self.head
        old = (self.model or "").encode()
        if self.model_in == "json":
            head = _with_model(head, name)
        elif self.model_in == "form":
            head = _renamed(head, name).encode()
        elif self.model_in == "query":
            self.query = _renamed(self.query.encode(), name)
        elif self.model_in is None:
            pass
        elif head.startswith(old, self.model_at):
            head = head[: self.model_at] + name.encode() + head[self.model_at + len(old) :]
        else:
            raise ApiError(400, "invalid_form", "The form's `model` must be plain text.")
        self.length = self.length and self.length + len(head) - len(self.head)
        self.head = head
        self.model = name

    async def _find_in_parts(self, body: Body, boundary: bytes | None) -> None:
        chunks = []
        try:
            form = _Form(boundary or b"")
            while form.model is None and not body.at_eof():
                chunks.append(await body.read_some())
                form.parser.write(chunks[-1])
        except ValueError:
            raise ApiError(400, "invalid_form", "The body is not a multipart form.") from None
        self.head = b"".join(chunks)
        if form.model:
            # The name ends just before the boundary that follows the model's part.
            end = -1
            for _ in range(form.parts + 1):
                end = self.head.find(b"--" + (boundary or b""), end + 1)
            self.model = form.model.decode(errors="replace")
            self.model_in = "multipart"
            self.model_at = end - len(b"\r\n") - len(form.model)


class _Form:
    """Finds the field `model` in a multipart form, as the form is written to `parser`."""

    def __init__(self, boundary: bytes) -> None:
        self.model: bytes | None = None
        self.parts = 0  # the number of parts up to and including the model's
        self._header = bytearray()
        self._value = bytearray()
        self._is_model = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_value": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_data,
                "on_part_end": self._on_end,
            },
        )

    def _on_header_end(self) -> None:
        self._is_model |= parse_options_header(bytes(self._header))[1].get(b"name") == b"model"
        self._header.clear()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._is_model and self.model is None:
            self._value += data[start:end]

    def _on_end(self) -> None:
        if self.model is None:
            self.parts += 1
            self.model = bytes(self._value) if self._is_model else None
        if self.parts > _MOST_FIELDS:
            raise ValueError


def _model_of_json(data: bytes) -> str | None:
    try:
        return json_fields.model_of(data)
    except (ValueError, RecursionError) as error:
        raise _invalid_json(error) from None


def _with_model(data: bytes, name: str) -> bytes:
    try:
        return json_fields.with_model(data, name)
    except ValueError as error:  # the name of a field is not valid text
        raise _invalid_json(error) from None


def _invalid_json(error: Exception) -> ApiError:
    message = f"The body must be uncompressed JSON or a form, with `model` as text: {error}"
    return ApiError(400, "invalid_json", message)


def _pairs(data: bytes) -> list[tuple[str, str]]:
    try:
        text = data.decode(errors="replace")
        return parse_qsl(text, keep_blank_values=True, max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise ApiError(400, "invalid_form", f"There are over {_MOST_FIELDS} fields.") from None


def _renamed(data: bytes, name: str) -> str:
    return urlencode([(key, name if key == "model" else value) for key, value in _pairs(data)])
