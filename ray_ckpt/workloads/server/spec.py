"""`ServerSpec`: the description of one server, which every front end fills in."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ray_ckpt import fields
from ray_ckpt.errors import ConfigError
from ray_ckpt.fields import Count, Field, Nonblank, Setting, Text
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.settings import OPTIONS, Mode, Options, check_keywords

Kind = Literal["sglang", "vllm", "command"]


class ServerSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to start one server. When a reload changes any of this, the gateway restarts it."""

    kind: Kind
    words: list[str]  # the command, or else the server's own flags without ours
    options: Options
    warmup: Annotated[
        Nonblank | None,
        Setting("the path of a file", "FILE", "Requests to run before the capture, as JSON Lines."),
    ] = None

    # Only for SGLang and vLLM.
    multi_gpu: Annotated[
        bool,
        Setting(
            "true or false",
            help="Use snapshots of several GPUs even if `ray-ckpt doctor --gpus N` has not passed.",
        ),
    ] = False

    # Only for a command. The gateway applies `timeout` to SGLang and vLLM too.
    port: Annotated[
        int,
        Meta(ge=1, le=0xFFFF),
        Setting("a number from 1 to 65535", "N", "The TCP port of the command. Required."),
    ] = 0
    ready: Annotated[
        Annotated[str, Meta(pattern=r"\A/[!-~]*\Z")] | None,
        Setting(
            "a path like /health, with no host and no spaces",
            "PATH",
            "It is ready when this answers 200. Default: when the port accepts.",
        ),
    ] = None
    timeout: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Setting("seconds, such as 600", "SECONDS", "Wait this long for it, even if it is idle."),
    ] = None

    # Only behind the gateway, which gives each server a process of its own.
    name: str = ""
    env: Annotated[dict[Text, Text], Setting("a mapping of `NAME: value`")] = {}
    python: Annotated[Nonblank | None, Setting("the path of a Python interpreter")] = None
    gpus: Count = 1
    stop_timeout: Annotated[  # between SIGTERM and SIGKILL
        float, Meta(ge=0, le=3600), Setting("3600 seconds or less, since other models must wait")
    ] = 30

    @classmethod
    def parse(
        cls, kind: Kind, words: object, front_end: FrontEnd, *layers: Mapping[str, Any]
    ) -> "ServerSpec":
        """Check what a user gave. No message repeats one of `words`, since it may be a secret.

        Each layer maps the names of `settings_for` to values, and overrides the layers before it.
        The --snapshot-* flags among the words of SGLang or vLLM override them all.
        """
        known = settings_for(kind, front_end)
        checked = [check_keywords(known, layer) for layer in layers]
        arguments = _as_arguments(kind, words, may_be_empty=front_end is FrontEnd.LAUNCHER)
        if kind != "command":
            arguments, our_flags = _split_flags(arguments, settings_for(kind, FrontEnd.LAUNCHER))
            checked.append(our_flags)
        options = Options(network="private", front_end=front_end)
        own: dict[str, Any] = {}
        for layer in checked:
            if layer.get("mode") == "create":
                layer |= {"mode": "auto", "publishing": True}
            own |= {name: layer.pop(name) for name in layer.keys() & FIELDS}
            options = options.updated(layer)
        spec = cls(kind=kind, words=arguments, options=options, **own)
        spec._refuse_conflicts()
        return spec

    def _refuse_conflicts(self) -> None:
        front_end = self.options.front_end
        if self.kind == "command" and not self.port:
            raise ConfigError(f"A command needs `{front_end.spell('port')}`, on which it listens.")
        if self.options.network != "private":
            raise ConfigError(
                "A server needs a private network, since a snapshot cannot keep a port of the "
                "host's.",
                fix=f"Leave out `{front_end.spell('network')}`, or use the mode off.",
            )
        if front_end in _COMMAND_LINES:
            return
        if self.options.publishing:
            raise ConfigError(
                "--snapshot-mode create never serves, so leave it out behind the gateway or Ray "
                "Serve.",
                fix="Take the snapshot with the server's launcher, or with `ray-ckpt build`.",
            )
        if self.kind != "command" and any(word.startswith("--ssl-") for word in self.words):
            raise ConfigError(NO_TLS, fix="Leave out the --ssl-* flags.")


FIELDS = fields.of(ServerSpec)
NO_TLS = "Behind the gateway or Ray Serve, TLS is the proxy's job."

_COMMAND_LINES = (FrontEnd.LAUNCHER, FrontEnd.COMMAND)
# A command line has one more mode, for build jobs.
_MODE_FLAG = Field(
    Annotated[
        Literal[Mode, "create"],
        Setting(
            f"{OPTIONS['mode'].setting.takes}, create",
            "MODE",
            "auto restores, or else starts and captures. restore never captures. require restores "
            "or fails. off uses no snapshot. create captures, publishes and exits. "
            f"{OPTIONS['mode'].setting.help}",
        ),
    ]
)


def settings_for(kind: Kind, front_end: FrontEnd) -> dict[str, Field]:
    """Return all that a user may set for this kind of server, the options included."""
    own = ("port", "ready", "warmup", "timeout") if kind == "command" else ("warmup", "multi_gpu")
    known = {name: FIELDS[name] for name in own} | OPTIONS
    return known | {"mode": _MODE_FLAG} if front_end in _COMMAND_LINES else known


def _as_arguments(kind: Kind, words: object, may_be_empty: bool) -> list[str]:
    is_list = isinstance(words, list | tuple) and (words or may_be_empty)
    items: Any = words if is_list else [None]
    if not all(type(it) in (str, int, float) or isinstance(it, os.PathLike) for it in items):
        what = "The command" if kind == "command" else "The flags"
        raise ConfigError(
            f"{what} must be a list that is not empty, with one argument in each item, such as "
            "[..., '--port', '8000'].",
            fix="In YAML, quote JSON, true and false.",
        )
    if any("\0" in str(item) for item in items):
        raise ConfigError("An argument contains a NUL character.", fix="Take it out.")
    return list(map(str, items))


def _split_flags(
    words: Sequence[str], known: Mapping[str, Field]
) -> tuple[list[str], dict[str, Any]]:
    """Return the server's own flags, and the values of the --snapshot-* flags among them."""
    names = {FrontEnd.LAUNCHER.spell(name): name for name in known}
    theirs = []
    ours: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        flag, equals, text = word.partition("=")
        if not flag.startswith(("--snapshot-", "--snapshot_")):
            theirs.append(word)
            continue
        fields.check_name(flag, names, f"There is no flag {flag}.")
        name = names[flag]
        field = known[name]
        if field.kind is bool:
            if equals:
                raise ConfigError(f"{flag} takes no value.")
            text = "true"
        elif not equals:
            text = next(remaining, "")
        if not text or text.startswith("--"):
            raise ConfigError(f"{flag} needs a value.")
        value = field.read(flag, text)
        ours[name] = ours.get(name, ()) + value if field.kind is tuple else value
    return theirs, ours
