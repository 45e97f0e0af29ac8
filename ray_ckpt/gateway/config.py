"""Reads a models file: the servers behind the gateway, their names, and the pool's limits."""

import os
import re
from contextlib import suppress
from typing import Annotated, Any, get_args

import msgspec

from ray_ckpt import fields
from ray_ckpt.errors import ConfigError
from ray_ckpt.fields import Field, Nonblank, PositiveCount, Setting, Text
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gateway import document, keys, routes
from ray_ckpt.gateway.document import Value
from ray_ckpt.gateway.keys import ApiKey
from ray_ckpt.gateway.proxy.client_side import STALL_SECONDS
from ray_ckpt.gateway.routes import Routing
from ray_ckpt.gpu.sleep_plan import CONVERSATION_RAM
from ray_ckpt.pool.state import Limits
from ray_ckpt.rpc import calls
from ray_ckpt.settings import OPTIONS
from ray_ckpt.sizes import parse_size
from ray_ckpt.workloads.server.errors import WrongFlags
from ray_ckpt.workloads.server.spec import FIELDS, Kind, ServerSpec, settings_for

Size = Annotated[Text, Setting("a size such as 64MiB")]


class Serving(msgspec.Struct, frozen=True, kw_only=True):
    """The keys at the top of the file that say how the gateway treats its clients."""

    access_log: Annotated[Nonblank | None, Setting("a path, or - for standard output")] = None
    allowed_origins: Annotated[tuple[Text, ...], Setting("an origin, or a list of origins")] = ()
    max_connections: PositiveCount = 4096
    stall_seconds: Annotated[
        float, msgspec.Meta(ge=0.1, le=3600), Setting("a number of seconds from 0.1 to 3600")
    ] = STALL_SECONDS


KINDS: tuple[Kind, ...] = get_args(Kind)
_LIMITS = fields.of(Limits)
_ROUTING = fields.of(Routing)
_SERVING = fields.of(Serving)
_SIZE = Field(Size)
_NAMES = Field(Annotated[tuple[Text, ...], Setting("a name, or a list of names")])
_PATH = Field(Annotated[Nonblank, Setting("a path")])
_SWITCH = Field(Annotated[bool, Setting("true or false")])
TOP_FIELDS = {
    **OPTIONS,
    **_LIMITS,
    **_SERVING,
    "conversation_ram": _SIZE,
    "max_request_size": _SIZE,
    "max_buffered_size": _SIZE,
}
MODEL_FIELDS = {
    **FIELDS,
    **OPTIONS,
    **_ROUTING,
    "pin": _SWITCH,
    "preload": _SWITCH,
    "gpu_memory": _SIZE,
    "aliases": _NAMES,
}
_TOP_KEYS = ("models", "keys", *TOP_FIELDS)
_MODEL_KEYS = (*KINDS, *MODEL_FIELDS, "adapters")

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
_DEFAULT_PORT = re.compile(r"\A(http://.*):80\Z|\A(https://.*):443\Z")
_ADAPTER_FLAGS = {"sglang": "--lora-paths", "vllm": "--lora-modules"}
_RANKS_SHARE_GPUS = "NCCL_MULTI_RANK_GPU_ENABLE"  # if it is 1, NCCL lets ranks share a GPU


class Config(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    servers: dict[str, ServerSpec]
    names: dict[str, str]  # maps each model's name, and each of its aliases, to its name
    routing: dict[str, Routing]
    pinned: set[str]
    preloaded: tuple[str, ...]  # the models to load when the gateway starts, in the file's order
    # What a model is expected to take of each GPU, in bytes or as a share, if the file says so.
    gpu_memory: dict[str, int | float]
    limits: Limits
    serving: Serving
    max_request_size: int
    max_buffered_size: int  # of the bodies of all open requests together
    # None if the file has no `keys`. Otherwise a caller needs a key, even if none is listed.
    keys: dict[str, ApiKey] | None


def read(path: str) -> Config:
    """Raises ConfigError with the line and the key of a mistake."""
    root = document.load(path)
    top = root.settings(_TOP_KEYS)
    if "models" not in top or not (models := top["models"].items()):
        root.refuse("this file needs `models`, with at least one.")
    shared_options = document.read(top, OPTIONS)
    limits = Limits(
        **document.read(top, _LIMITS),
        conversation_ram=_size(top, "conversation_ram", CONVERSATION_RAM),
    )
    servers = {}
    names = {name: name for name in models}
    pinned = set()
    preloaded = []
    gpu_memory = {}
    for name, model in models.items():
        _check_name(name, model)
        given = model.settings(_MODEL_KEYS)
        servers[name] = _server(name, model, given, shared_options)
        for alias in given["aliases"].read("aliases", _NAMES) if "aliases" in given else ():
            _check_name(alias, given["aliases"])
            if names.setdefault(alias, name) != name:
                given["aliases"].refuse(f"{alias} names the model {names[alias]} already.")
        if "pin" in given and given["pin"].read("pin", _SWITCH):
            pinned.add(name)
        if "preload" in given and given["preload"].read("preload", _SWITCH):
            preloaded.append(name)
        if expected := _size(given, "gpu_memory", default=0) or _memory_share(servers[name]):
            gpu_memory[name] = expected
    routing = {name: _routing(model.settings(_MODEL_KEYS), names) for name, model in models.items()}
    least = min(len(pinned) + 1, len(servers))  # the models that are not pinned need one place
    if limits.max_awake and limits.max_awake < least:
        top["max_awake"].refuse(f"with {len(pinned)} pinned, this must be {least} or more.")
    request_size = _size(top, "max_request_size", default=64 << 20)
    buffered_size = _size(top, "max_buffered_size", default=max(1 << 30, request_size))
    if buffered_size < request_size:
        top["max_buffered_size"].refuse("this must be at least as large as max_request_size.")
    keys_section = root.items().get("keys")
    return Config(
        path=path,
        servers=servers,
        names=names,
        routing=routing,
        pinned=pinned,
        preloaded=tuple(preloaded),
        gpu_memory=gpu_memory,
        limits=limits,
        serving=_serving(top),
        max_request_size=request_size,
        max_buffered_size=buffered_size,
        keys=keys.read(keys_section, names) if keys_section else None,
    )


def read_again(current: Config) -> Config:
    """Reads the file for a reload. Deleting `keys` from it does not open the gateway to all."""
    config = read(current.path)
    if config.keys is None and current.keys is not None:
        return msgspec.structs.replace(config, keys={})
    return config


def is_models_file(path: str) -> bool:
    """Tell a models file from a Serve configuration, which has `applications` instead."""
    with suppress(ConfigError):
        return "models" in map(str.lower, document.load(path).items())
    return False


def _size(given: dict[str, Value], key: str, default: int) -> int:
    if key not in given:
        return default
    text = given[key].read(key, _SIZE)
    with given[key].blamed():
        return parse_size("this", text)


def _memory_share(spec: ServerSpec) -> float | None:
    """vLLM's flag is a share of the whole GPU. SGLang's is a share of whatever it finds free."""
    if spec.kind != "vllm":
        return None
    share: float | None = calls.find("vllm_ext.flags:memory_share")(spec.words)
    return share


def _serving(top: dict[str, Value]) -> Serving:
    settings = document.read(top, _SERVING)
    origins = [_as_browsers_send(origin) for origin in settings.pop("allowed_origins", ())]
    if not all(map(_ORIGIN.fullmatch, origins)):
        top["allowed_origins"].refuse(
            "write an origin with its scheme and no path, like https://chat.example.com or "
            'http://localhost:3000. "*" alone stands for every origin.'
        )
    if "access_log" in settings:
        settings["access_log"] = os.path.expanduser(settings["access_log"])
    return Serving(allowed_origins=tuple(origins), **settings)


def _as_browsers_send(origin: str) -> str:
    return _DEFAULT_PORT.sub(r"\1\2", origin.strip().lower().removesuffix("/"))


def _server(
    name: str, model: Value, given: dict[str, Value], shared_options: dict[str, Any]
) -> ServerSpec:
    kinds = [kind for kind in KINDS if kind in given]
    if len(kinds) != 1:
        model.refuse("a model needs exactly one of sglang, vllm and command.")
    kind = kinds[0]
    of_launch = settings_for(kind, FrontEnd.FILE)
    gateway_keys = ("env", "python", "gpus", "stop_timeout" if kind == "command" else "timeout")
    for key in sorted((given.keys() & FIELDS) - {*of_launch, *gateway_keys}):
        given[key].refuse(f"this is for {'sglang and vllm' if kind == 'command' else 'a command'}.")
    words = given[kind].words()
    settings = document.read(given, of_launch)
    with given[kind].blamed():
        spec = ServerSpec.parse(kind, words, FrontEnd.FILE, shared_options, settings)

    more = document.read(given, {key: FIELDS[key] for key in gateway_keys})
    for variable, value in given["env"].items().items() if "env" in given else ():
        if not variable or "=" in variable:
            value.refuse("write a variable as `NAME: value`.")
        if variable == "CUDA_VISIBLE_DEVICES":
            how = "with `gpus`" if kind == "command" else "in the flags, as --tensor-parallel-size"
            value.refuse("the gateway chooses among its own GPUs.", fix=f"Say how many {how}.")
    if "python" in more:
        more["python"] = os.path.expanduser(more["python"])
    if "adapters" in given and given["adapters"].is_mapping:
        more["words"] = spec.words + _adapter_flags(spec, given["adapters"])
    spec = msgspec.structs.replace(spec, name=name, **more)
    return msgspec.structs.replace(spec, gpus=_gpu_count(spec, given.get("gpus")))


def _gpu_count(spec: ServerSpec, given: Value | None) -> int:
    """Return how many GPUs a model takes, and refuse a `gpus` that contradicts its flags."""
    # `gpus: 0` contradicts no flags, since the ranks of a server can run on the CPU.
    if spec.kind == "command" or spec.gpus == 0:
        return spec.gpus
    try:
        needed: int = calls.find(f"{spec.kind}_ext.flags:gpus_needed")(spec.words)
    except WrongFlags:
        return spec.gpus  # the server's own parser says what is wrong, when the model starts
    if given is None:
        return needed
    may_share = {**os.environ, **spec.env}.get(_RANKS_SHARE_GPUS) == "1"
    if spec.gpus > needed or (spec.gpus < needed and not may_share):
        given.refuse(
            f"this is {spec.gpus}, but the flags of {spec.name} need {needed}.",
            fix="Take out `gpus`, since the flags decide. To use another number of GPUs, change "
            "--tensor-parallel-size or the other flags for parallelism.",
        )
    return spec.gpus


def _adapter_flags(spec: ServerSpec, adapters: Value) -> list[str]:
    """Return the flags that load these adapters at the start, so that the snapshot has them."""
    if spec.kind not in _ADAPTER_FLAGS:
        adapters.refuse("a command loads its adapters itself.", fix="List only their names.")
    flag = _ADAPTER_FLAGS[spec.kind]
    present = {word.partition("=")[0].replace("_", "-") for word in spec.words}
    if flag in present:
        adapters.refuse(
            f"the flags have {flag} too.", fix="Take it out, or list only the names here."
        )
    pairs = []
    for name, path in adapters.items().items():
        if path.is_blank or "=" in name or name.startswith(("-", "{")):
            path.refuse("write an adapter as `name: path`, with no = in the name.")
        pairs.append(f"{name}={os.path.expanduser(path.read('an adapter', _PATH))}")
    enabling = [] if "--enable-lora" in present else ["--enable-lora"]
    return [*enabling, flag, *pairs] if pairs else []


def _routing(given: dict[str, Value], names: dict[str, str]) -> Routing:
    adapters: tuple[str, ...] = ()
    if value := given.get("adapters"):
        adapters = tuple(value.items()) if value.is_mapping else value.read("adapters", _NAMES)
        for adapter in adapters:
            _check_name(adapter, value)
            if adapter in names:
                value.refuse(f"{adapter} names the model {names[adapter]} already.")
    routing = Routing(adapters=adapters, **document.read(given, _ROUTING))
    if not all(map(routes.is_pattern, routing.client_routes)):
        given["client_routes"].refuse("write a route like /speak, or like POST /voices/*.")
    return routing


def _check_name(name: str, value: Value) -> None:
    if not (name.isprintable() and re.fullmatch(r"[^\s/]+(/[^\s/]+)*", name)):
        value.refuse("a name must have no spaces, and no / at either end.")
