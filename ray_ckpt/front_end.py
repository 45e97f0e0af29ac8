"""The ways in which a user describes a launch, and how advice is worded for each of them."""

from collections.abc import Callable
from enum import Enum


class FrontEnd(Enum):
    PYTHON = "python"  # Engine, Pool and @checkpointable, which start a class of the user's
    BIND = "bind"  # a server in Ray Serve, described in Python: SGLang.bind(), Command.bind()
    LAUNCHER = "launcher"  # sglang-fast-launch and vllm-fast-launch
    COMMAND = "command"  # ray-ckpt launch
    FILE = "file"  # a gateway's models file, or a Ray Serve configuration

    def spell(self, option: str, value: str = "") -> str:
        """Return a field of `Options`, and its value if given, as users type it here."""
        if self in (FrontEnd.PYTHON, FrontEnd.BIND):
            return f'{option}="{value}"' if value else f"{option}="
        if self is FrontEnd.FILE:
            return f"{option}: {value}".rstrip()
        prefix = "--snapshot-" if self is FrontEnd.LAUNCHER else "--"
        return f"{prefix}{option.replace('_', '-')} {value}".rstrip()

    @property
    def has_hooks(self) -> bool:
        """Whether the user writes a class, which can define hooks such as before_snapshot()."""
        return self is FrontEnd.PYTHON


# Advice that names an option or a hook is a function that words it for one front end. It is not a
# template, so a path or a name of the user's can safely be part of it.
Advice = Callable[[FrontEnd], str]


def if_hooks(advice: str, otherwise: str = "") -> Advice:
    """Return advice that is given only where there are hooks. Other front ends get `otherwise`."""
    return lambda front_end: advice if front_end.has_hooks else otherwise
