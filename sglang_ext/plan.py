"""Sorts a command line into what a snapshot holds and what belongs to one launch."""

import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash

from ray_ckpt.snapshot.identity import key_of
from ray_ckpt.snapshot.launch import Launch
from sglang_ext import flags as flag_parser
from sglang_ext import grammar, hub, plugin, refusals
from sglang_ext.command import Command
from sglang_ext.errors import WrongFlags

_SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")
_TLS = ("ssl_certfile", "ssl_keyfile", "ssl_keyfile_password", "ssl_ca_certs")
_PER_LAUNCH = ("host", "port", "random_seed", *_SECRETS, *_TLS)
_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"
_PATH_ENDINGS = ("path", "paths", "file", "dir", "folder", "template", "config", "map", "location")

# All of the server is on one node, in a network of its own.
_LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# The driver cannot checkpoint memory that processes share.
_NO_SHARING = {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_SHM_DISABLE": "1"}


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    # The snapshot's.
    model: str
    identity: dict[str, str]
    launch: Launch
    flags: list[str]
    ranks: int
    repos: list[hub.Repo]
    download_dir: str | None
    warmup: list[tuple[str, str, dict[str, Any]]]
    # This launch's: the engine sees none of it until it serves.
    fields: dict[str, Any]
    tls: dict[str, str]
    withheld: dict[str, str | None]
    shown_flags: list[str]


def make(command: Command, announce: Callable[[str], None], roots: dict[str, str]) -> Plan:
    """Raises WrongFlags or Declined for what is better left to SGLang's own launcher."""
    requests = []
    if command.warmup:
        from sglang_ext import warmup

        requests = warmup.read(command.warmup)
    flag_parser.as_launch_server(command.flags)  # declines at once what no grammar would help with
    known, env = grammar.load(command.options, announce), dict(os.environ)
    flags = flag_parser.parse(command.flags, known)
    refusals.check(flags, env, command.multi_gpu)
    values, words = flags.values, flags.words(without=_PER_LAUNCH)
    tls, repos = _tls(values), hub.resolve(values, env)

    withheld = _withhold(env, offline=bool(repos))
    if "--mm-feature-transport" in known.flags:  # on a GPU, 0.5 would choose CUDA IPC
        words.append("--mm-feature-transport=cpu")
    if refusals.on_several_gpus(flags):
        env |= _NO_SHARING
        words.append("--disable-custom-all-reduce")
    launch = _launch(env, roots, _collector_ports({**known.defaults, **values}))

    identity = {"SGLang": grammar.version(), **_identity(values, repos, launch)}
    if requests:
        sent = msgspec.json.encode([request[1:] for request in requests], order="sorted")
        identity["--snapshot-warmup"] = xxhash.xxh3_128_hexdigest(sent)

    fields = {name: values.get(name, known.defaults.get(name)) for name in ("host", "port")}
    fields["random_seed"] = values.get("random_seed", int.from_bytes(os.urandom(4)) >> 2)
    fields["api_key"] = values.get("api_key")
    from_env = None if identity["SGLang"].startswith("0.") else withheld[_ADMIN_KEY] or None
    fields["admin_api_key"] = values.get("admin_api_key", from_env)
    return Plan(
        model=values["model_path"],
        identity=identity,
        launch=launch,
        flags=words,
        ranks=values.get("tp_size", 1),
        repos=repos,
        download_dir=values.get("download_dir"),
        warmup=requests,
        fields=fields,
        tls=tls,
        withheld=withheld,
        shown_flags=flags.words(without=(*_SECRETS, "hicache_storage_backend_extra_config")),
    )


def _identity(values: dict[str, Any], repos: list[hub.Repo], launch: Launch) -> dict[str, str]:
    parts = {f"revision of {repo.name} ({at})": repo.commit for at, repo in enumerate(repos, 1)}
    for field, value in values.items():
        if field in _PER_LAUNCH or field in hub.REVISION_FIELDS:
            continue
        text = value if isinstance(value, str) else repr(value)
        if field.endswith(_PATH_ENDINGS) and _is_relative_path(value):
            text += f" in {launch.cwd}"
        text = launch.inside(text)
        if any(mark in text for mark in "{@?"):  # JSON and URLs may hold credentials
            text = key_of({field: text})
        parts[f"--{field.replace('_', '-')}"] = text
    return parts


def _is_relative_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_relative_path, value))
    if not isinstance(value, str):
        return False
    if value.lstrip().startswith("{"):
        return any(map(_is_relative_path, value.split('"')[1::2]))
    return any(
        path.startswith(".") or (not os.path.isabs(path) and os.path.exists(path))
        for path in (value, value.partition("=")[2])
    )


def _tls(values: dict[str, Any]) -> dict[str, str]:
    given = {field.removeprefix("ssl_"): values[field] for field in _TLS if values.get(field)}
    if given and not given.keys() >= {"certfile", "keyfile"}:
        raise WrongFlags("TLS needs both --ssl-certfile and --ssl-keyfile")
    for name in given.keys() - {"keyfile_password"}:
        if not os.path.isfile(given[name]):
            raise WrongFlags(f"there is no file {given[name]}")
        given[name] = os.path.abspath(given[name])
    return given


def _withhold(env: dict[str, str], offline: bool) -> dict[str, str | None]:
    """Take the credentials out of `env`. Returns what puts it back as it was."""
    before = {name: env.pop(name, None) for name in (*hub.TOKEN_VARIABLES, _ADMIN_KEY)}
    before |= {name: env.get(name) for name in ("HF_TOKEN_PATH", "HF_HUB_OFFLINE")}
    env["HF_TOKEN_PATH"] = os.devnull
    if offline:  # so that the engine loads the commit that was resolved, and needs no token
        env["HF_HUB_OFFLINE"] = "1"
    return before


def _collector_ports(values: dict[str, Any]) -> list[int]:
    """A trace collector on the host's loopback, which the private network would not reach."""
    address = str(values.get("otlp_traces_endpoint")).rpartition("://")[2].partition("/")[0]
    host, _, port = address.rpartition(":")
    local = host in ("localhost", "127.0.0.1", "0.0.0.0", "[::1]")
    return [int(port)] if values.get("enable_trace") and local and port.isdecimal() else []


def _launch(env: dict[str, str], roots: dict[str, str], host_ports: list[int]) -> Launch:
    env = {**env, **_LOOPBACK, plugin.SWITCH: "1"}
    env.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or its idle workers are stored too
    if env.get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] += f",{plugin.NAME}"
    return Launch(
        argv=[sys.executable, "-P", "-m", "sglang_ext.inside.boot"],
        env=env,
        cwd=os.getcwd(),
        host_ports=host_ports,
        sys_path=fresh_sys_path(),
        roots=roots,
    )


def fresh_sys_path() -> list[str]:
    """That of a new `python -P`. A script, or Ray, puts folders of its own in front of ours."""
    library = os.path.dirname(os.__file__)
    first = sys.path.index(library) if library in sys.path else 0
    return [*filter(None, os.environ.get("PYTHONPATH", "").split(":")), *sys.path[first:]]
