"""Reads a file of models."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import document, routes
from ray_ckpt.gateway.document import Value
from ray_ckpt.gateway.spec import Kind, Routing, ServerSpec
from ray_ckpt.pool.policy import Limits
from ray_ckpt.settings import Options
from ray_ckpt.sizes import parse_size
from ray_ckpt.workloads.command.spec import Spec
from ray_ckpt.workloads.server.command import Command

Readers = dict[str, Callable[[Value], Any]]

_KINDS: tuple[Kind, ...] = get_args(Kind)
_LIMITS: Readers = {
    "max_awake": lambda it: it.count(1),
    "idle_seconds": Value.seconds,
    "time_slice": Value.seconds,
    "max_queue": lambda it: it.count(1),
}
_STORE: Readers = {"store": Value.text, "storage_options": Value.plain}
_OPTIONS: Readers = {
    "mode": Value.text,
    "version": Value.text,
    "ignore": Value.texts,
    "depends_on": Value.texts,
}
_OF_COMMAND: Readers = {
    "port": lambda it: it.count(1),
    "ready": Value.text,
    "warmup": Value.text,
    "timeout": Value.seconds,
}
_OF_MODEL = (
    *(*_KINDS, *_OF_COMMAND, "stop_timeout", "env", "python", "gpus", "pin", *_OPTIONS),
    *("aliases", "adapters", "served_name", "client_routes"),
)
_ADAPTER_FLAGS = {"sglang": "--lora-paths", "vllm": "--lora-modules"}


class Config(msgspec.Struct, frozen=True, kw_only=True):
    servers: dict[str, ServerSpec]
    names: dict[str, str]  # each model's own name, by that and by its aliases
    routing: dict[str, Routing]
    pinned: set[str]
    limits: Limits
    max_request_size: int


def read(path: str) -> Config:
    """Raises ConfigError with the line and the key."""
    root = document.load(path)
    top = root.settings(("models", *_STORE, *_LIMITS, "max_request_size"))
    if "models" not in top or not (models := top["models"].items()):
        root.refuse("this file needs `models`, with at least one.")
    store, limits = _options(top, _STORE), Limits(**_read(top, _LIMITS))
    servers, names, pinned = {}, {name: name for name in models}, set()
    for name, value in models.items():
        _check_name(name, value)
        given = value.settings(_OF_MODEL)
        servers[name] = _server(name, value, given, store)
        for alias in given["aliases"].texts() if "aliases" in given else ():
            _check_name(alias, given["aliases"])
            if names.setdefault(alias, name) != name:
                given["aliases"].refuse(f"{alias} names the model {names[alias]} already.")
        if "pin" in given and given["pin"].truth():
            pinned.add(name)
    routing = {name: _routing(value.settings(_OF_MODEL), names) for name, value in models.items()}
    least = len(pinned) + (len(pinned) < len(servers))
    if limits.max_awake and limits.max_awake < least:
        top["max_awake"].refuse(f"with {len(pinned)} pinned, this must be {least} or more.")
    size = 64 << 20
    if limit := top.get("max_request_size"):
        text = limit.text()
        size = limit.checked(lambda: parse_size("this", text))
    return Config(
        servers=servers,
        names=names,
        routing=routing,
        pinned=pinned,
        limits=limits,
        max_request_size=size,
    )


def is_models_file(path: str) -> bool:
    """A Serve config has `applications` instead."""
    with suppress(ConfigError):
        return "models" in map(str.lower, document.load(path).items())
    return False


def _server(name: str, value: Value, given: dict[str, Value], store: dict[str, Any]) -> ServerSpec:
    kinds = [kind for kind in _KINDS if kind in given]
    if len(kinds) != 1:
        value.refuse("a model needs exactly one of sglang, vllm and command.")
    kind, of_command = kinds[0], _read(given, _OF_COMMAND)
    if not (words := given[kind].words()):
        given[kind].refuse("this is empty.")
    if kind == "command":
        if "port" not in given:
            value.refuse("a command needs `port`, on which it listens.")
        given[kind].checked(lambda: Spec.parse(words, 1))
    else:
        for key in of_command.keys() - {"timeout"}:
            given[key].refuse(f"this is for a command. Use the flags of {kind}-fast-launch.")
        command = given[kind].checked(lambda: Command.parse(words))
        if command.create or any(word.startswith("--ssl-") for word in command.flags):
            given[kind].refuse("behind the gateway, leave out --ssl-* and --snapshot-mode create.")
    for key in of_command:
        _check_setting(given[key], {"port": 1, key: of_command[key]})
    if stop_timeout := given.get("stop_timeout"):
        if kind != "command":
            stop_timeout.refuse(f"this is for a command. {kind} has nothing to save when it stops.")
        of_command["stop_timeout"] = stop_timeout.seconds()
        if of_command["stop_timeout"] > 3600:
            stop_timeout.refuse("this must be 3600 or less, since other models wait meanwhile.")
    if "adapters" in given and given["adapters"].is_mapping:
        words += _adapter_flags(kind, words, given["adapters"])
    return ServerSpec(
        name=name,
        kind=kind,
        words=words,
        options=Options.parse(network="private", **store, **_options(given, _OPTIONS)),
        env=_environment(given["env"]) if "env" in given else {},
        python=os.path.expanduser(given["python"].text()) if "python" in given else None,
        gpus=given["gpus"].count(0) if "gpus" in given else 1,
        **of_command,
    )


def _adapter_flags(kind: Kind, words: list[str], adapters: Value) -> list[str]:
    """The flags with which the server loads these adapters at its start, into its snapshot."""
    if kind not in _ADAPTER_FLAGS:
        adapters.refuse("a command loads its adapters itself. List only their names.")
    flag = _ADAPTER_FLAGS[kind]
    present = {word.partition("=")[0].replace("_", "-") for word in words}
    if flag in present:
        adapters.refuse(f"the flags have {flag} too. Take it out, or list only the names here.")
    pairs = []
    for name, path in adapters.items().items():
        if path.is_blank or "=" in name or name.startswith(("-", "{")):
            path.refuse("write an adapter as `name: path`, with no = in the name.")
        pairs.append(f"{name}={os.path.expanduser(path.text())}")
    enabling = [] if "--enable-lora" in present else ["--enable-lora"]
    return [*enabling, flag, *pairs] if pairs else []


def _routing(given: dict[str, Value], names: dict[str, str]) -> Routing:
    adapters: list[str] = []
    if value := given.get("adapters"):
        adapters = list(value.items()) if value.is_mapping else value.texts()
        for adapter in adapters:
            _check_name(adapter, value)
            if adapter in names:
                value.refuse(f"{adapter} names the model {names[adapter]} already.")
    client_routes = given["client_routes"].texts() if "client_routes" in given else []
    if not all(map(routes.is_pattern, client_routes)):
        given["client_routes"].refuse("write a route like /speak, or like POST /voices/*.")
    return Routing(
        adapters=tuple(adapters),
        served_name=given["served_name"].text() if "served_name" in given else None,
        client_routes=tuple(client_routes),
    )


def _read(given: dict[str, Value], readers: Readers) -> dict[str, Any]:
    return {key: reader(given[key]) for key, reader in readers.items() if key in given}


def _options(given: dict[str, Value], readers: Readers) -> dict[str, Any]:
    values = _read(given, readers)

    def check(key: str) -> None:
        given[key].checked(lambda: Options.parse(**{key: values[key]}))

    for key in values:
        check(key)
    return values


def _check_setting(value: Value, settings: dict[str, Any]) -> None:
    value.checked(lambda: Spec.parse(["program"], **settings))


def _check_name(name: str, value: Value) -> None:
    if not (name.isprintable() and re.fullmatch(r"[^\s/]+(/[^\s/]+)*", name)):
        value.refuse("a name must have no spaces, and no / at either end.")


def _environment(value: Value) -> dict[str, str]:
    items = value.items()
    for name, item in items.items():
        if not name or "=" in name:
            item.refuse("write a variable as `NAME: value`.")
        if name == "CUDA_VISIBLE_DEVICES":
            item.refuse("the gateway chooses among its own GPUs. Say how many with `gpus`.")
    return {name: item.text() for name, item in items.items()}
