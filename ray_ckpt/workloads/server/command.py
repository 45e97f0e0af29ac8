"""The launcher's own flags. Everything else on the command line is the server's."""

from collections.abc import Sequence
from typing import Any, get_args

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.settings import Mode, Options

_MODES = (*get_args(Mode), "create")
_VALUED = (
    *("--snapshot-store", "--snapshot-mode", "--snapshot-warmup"),
    *("--snapshot-ignore", "--snapshot-version"),
)
_MULTI_GPU = "--snapshot-multi-gpu"


def usage(server: str, program: str) -> str:
    return f"""\
usage: {program} [--snapshot-... ] <{server}'s own flags>

Starts {server} from a snapshot. The first launch starts normally and takes one.

  --snapshot-store URL    a folder or an fsspec URL (default: $RAY_CKPT_STORE, or a local folder)
  --snapshot-mode MODE    auto     restore, or else start and capture (the default)
                          restore  restore, or else start; never capture
                          require  restore, or else fail with the reason
                          off      run {server}'s own launcher
                          create   capture, publish and exit
  --snapshot-warmup FILE  requests of your own to run before capture, as JSON Lines
  --snapshot-ignore NAME  a variable or a path pattern whose change is no miss; repeatable
  --snapshot-version TEXT names what the server fetches from other places than the hub
  --snapshot-multi-gpu    allow snapshots with tensor parallelism on several GPUs (untested)
"""


class Command(msgspec.Struct, frozen=True, kw_only=True):
    flags: list[str]  # the server's
    options: Options
    warmup: str | None
    multi_gpu: bool

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "Command":
        flags, ignore, rest = [], [], iter(argv)
        ours: dict[str, Any] = {}
        for word in rest:
            name, equals, value = word.partition("=")
            if name in _VALUED:
                ours[name] = value if equals else next(rest, "")
                if not ours[name] or ours[name].startswith("--"):
                    raise ConfigError(f"{name} needs a value.")
                if name == "--snapshot-ignore":
                    ignore.append(ours[name])
            elif word == _MULTI_GPU:
                ours[word] = True
            elif name == _MULTI_GPU:
                raise ConfigError(f"{name} takes no value.")
            elif name.startswith(("--snapshot-", "--snapshot_")):
                known = ", ".join((*_VALUED, _MULTI_GPU))
                raise ConfigError(f"There is no flag {name}. The launcher's own are: {known}.")
            else:
                flags.append(word)
        mode = ours.get("--snapshot-mode") or Options().effective_mode
        if mode not in _MODES:
            raise ConfigError(f"--snapshot-mode is {mode!r}. Use one of: {', '.join(_MODES)}.")
        options = Options.parse(
            store=ours.get("--snapshot-store"),
            ignore=ignore,
            version=ours.get("--snapshot-version"),
            network="private",
            mode="auto" if mode == "create" else mode,
        )
        return cls(
            flags=flags,
            options=msgspec.structs.replace(options, publishing=mode == "create"),
            warmup=ours.get("--snapshot-warmup"),
            multi_gpu=_MULTI_GPU in ours,
        )

    @property
    def create(self) -> bool:
        return self.options.publishing

    @property
    def needs_snapshot(self) -> bool:
        return self.create or self.options.mode == "require"
