"""Sorts a command line into what is part of a snapshot and what may differ between launches."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from ray_ckpt.gpu import nccl_settings
from ray_ckpt.inputs.key.identity import key_of
from ray_ckpt.inputs.revisions import TOKEN_VARIABLES
from ray_ckpt.rpc.calls import Unimported, name_of
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.server import hub, several_gpus
from ray_ckpt.workloads.server.backend import Backend, fresh_sys_path
from ray_ckpt.workloads.server.errors import WrongFlags
from ray_ckpt.workloads.server.flags import Flags

if TYPE_CHECKING:
    from ray_ckpt.workloads.server.inside import hub_client
    from ray_ckpt.workloads.server.warmup import Request
else:
    hub_client = Unimported("ray_ckpt.workloads.server.inside.hub_client")

_API_KEY_HEADERS = ("authorization", "x-api-key")
_TLS_FILES = ("certfile", "keyfile", "ca_certs")


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    # What is part of the snapshot.
    model: str
    identity: dict[str, str]
    launch: Launch
    flags: list[str]
    ranks: int
    data_parallel_size: int  # how many groups of those ranks take requests of their own
    changes: several_gpus.Changes | None  # None unless it has several ranks on GPUs
    repos: list[hub.Repo]
    download_dir: str | None
    warmup: list["Request"]
    # What belongs to this launch only. The engine gets it after the capture, just before it serves.
    fields: dict[str, Any]
    tls: dict[str, str]
    withheld: dict[str, str | None]
    shown_flags: list[str] = []

    def flags_for_engine(self, inside: Callable[[str], str]) -> list[str]:
        """Return `flags` with each path changed by `inside` to where the engine sees it."""
        # One of the words may be the text of a --config file, in which each line can end in a path.
        return ["\n".join(map(inside, word.split("\n"))) for word in self.flags]

    def for_snapshots(self) -> "Plan":
        """Return this plan with its `changes` made."""
        assert self.changes is not None
        env = {**self.launch.env, **self.changes.variables(), several_gpus.FOR_SNAPSHOTS: "1"}
        launch = msgspec.structs.replace(self.launch, env=env)
        return msgspec.structs.replace(self, launch=launch, flags=self.flags + self.changes.flags)


def read_warmup(path: str | None, more_paths: dict[str, str] | None = None) -> list["Request"]:
    """Read the user's requests, without the API keys that their headers may have.

    An API key must not reach the snapshot, and the warm-up is sent with a temporary one anyway.
    """
    if not path:
        return []
    from ray_ckpt.workloads.server import warmup  # it imports json, which slows a restore

    requests = warmup.read(path, more_paths, skip_unknown=True)
    for request in requests:
        for name in [name for name in request.headers if name.lower() in _API_KEY_HEADERS]:
            del request.headers[name]
    return requests


def identity(
    server: Backend,
    values: Mapping[str, Any],
    repos: list[hub.Repo],
    launch: Launch,
    requests: list["Request"],
) -> dict[str, str]:
    """Return the server's parts of the lookup key. `values` has the flags that must match."""
    parts = {server.name: server.version(), "launcher code": server.launcher_code()}
    parts |= {f"revision of {repo.name} ({at})": repo.commit for at, repo in enumerate(repos, 1)}
    for field, value in values.items():
        text = value if isinstance(value, str) else repr(value)
        if _is_relative_path(value):
            text += f" in {launch.cwd}"
        text = launch.inside(text)
        if any(mark in text for mark in "{@?"):  # JSON and URLs may contain credentials
            text = key_of({field: text})
        parts[f"--{field.replace('_', '-')}"] = text
    if requests:
        from ray_ckpt.workloads.server import warmup

        parts["--snapshot-warmup"] = xxhash.xxh3_128_hexdigest(warmup.describe(requests))
    return parts


def tls(flags: Flags, fields: Collection[str]) -> dict[str, str]:
    """Return the arguments of tls.context, from the server's --ssl-* flags."""
    given = {name.removeprefix("ssl_"): text for name in fields if (text := flags.text(name))}
    if given.get("cert_reqs") == "0":  # this is the default, so it does not ask for TLS
        del given["cert_reqs"]
    if given and not given.keys() >= {"certfile", "keyfile"}:
        raise WrongFlags("TLS needs both --ssl-certfile and --ssl-keyfile")
    for name in given.keys() & _TLS_FILES:
        if not os.path.isfile(given[name]):
            raise WrongFlags(f"there is no file {given[name]}")
        given[name] = os.path.abspath(given[name])
    return given


def withhold(env: dict[str, str], key: str) -> dict[str, str | None]:
    """Take the variable `key` and the hub's credentials out of `env`, and return their values."""
    before = {name: env.pop(name, None) for name in (*TOKEN_VARIABLES, key)}
    before["HF_TOKEN_PATH"] = env.get("HF_TOKEN_PATH")
    env["HF_TOKEN_PATH"] = os.devnull
    return before


def launch(boot: str, env: dict[str, str], roots: dict[str, str], collector: str | None) -> Launch:
    """Describe a process that runs our module `boot`. The server sends traces to `collector`."""
    # All of the server is on one node, in a network of its own.
    env = {**env, **nccl_settings.ON_LOOPBACK}
    env.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or the snapshot has idle compilers
    env["HF_HUB_DISABLE_TELEMETRY"] = "1"  # a background request could outlast the start
    env["RAY_CKPT_PROCESS_HOOK"] = name_of(hub_client.install)
    return Launch(
        argv=[sys.executable, "-P", "-m", boot],
        env=env,
        cwd=os.getcwd(),
        host_ports=loopback_ports([collector or ""]),
        sys_path=fresh_sys_path(),
        roots=roots,
    )


def loopback_ports(addresses: Iterable[str]) -> list[int]:
    """Return the ports of the loopback addresses. A private network reaches only listed ones."""
    ports = set()
    for address in addresses:
        authority = address.rpartition("://")[2].partition("/")[0].rpartition("@")[2]
        host, _, port = authority.rpartition(":")
        if host in ("localhost", "127.0.0.1", "0.0.0.0", "[::1]") and port.isdecimal():
            ports.add(int(port))
    return sorted(ports)


def _is_relative_path(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_is_relative_path, value))
    if not isinstance(value, str):
        return False
    # The path may be the whole value, or follow "NAME=", or be a string within JSON.
    candidates = [value, *value.split('"')[1::2]]
    candidates += [text.partition("=")[2] for text in candidates]
    return any(
        path.startswith(".") or (not os.path.isabs(path) and os.path.exists(path))
        for path in candidates
    )
