"""The ways in which a user describes a launch, and how each of them spells an option."""

from enum import Enum


class FrontEnd(Enum):
    """Each value is the pattern that turns an option's name into what the user types."""

    PYTHON = "{keyword}="  # Engine, Pool and @checkpointable
    LAUNCHER = "--snapshot-{flag}"  # sglang-fast-launch and vllm-fast-launch
    COMMAND = "--{flag}"  # ray-ckpt launch
    FILE = "{keyword}:"  # a gateway's models file, or a Ray Serve configuration

    def spell(self, option: str) -> str:
        """Return the name of a field of `Options` as users of this front end write it."""
        return self.value.format(keyword=option, flag=option.replace("_", "-"))
