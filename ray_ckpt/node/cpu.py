"""Describes this CPU, to decide whether a process that ran on another CPU can continue on it."""

import functools
import re

# The CPU flags by which libraries choose which machine code to run. We ignore the other flags,
# because they vary with the microcode and the hypervisor.
_INSTRUCTIONS = re.compile(
    r"(avx|amx|s?sse|fma|bmi).*|f16c|v?aes|sha_ni|gfni|v?pclmulqdq|adx|abm|movbe|popcnt"
    r"|rdrand|rdseed|rtm"
)
# The CPU flags that add registers, or change how registers are saved.
_REGISTERS = re.compile(r"avx|avx512f|amx_tile|apx.*|mpx|ospke|xsave.*")


def family() -> str:
    """The CPU's maker and register features, which must be the same at capture and restore.

    glibc sizes its area for saved registers once, when a process starts. More registers would
    overrun that area, and each maker lays them out in its own way.
    """
    return " ".join([*_field("vendor_id"), *sorted(filter(_REGISTERS.fullmatch, _field("flags")))])


def instruction_sets() -> str:
    """The instruction sets that a CPU needs to restore a snapshot made here. It may have more."""
    return " ".join(sorted(filter(_INSTRUCTIONS.fullmatch, _field("flags"))))


def _field(name: str) -> list[str]:
    return _first_processor().get(name, "").split()


@functools.cache
def _first_processor() -> dict[str, str]:
    fields = {}
    with open("/proc/cpuinfo") as file:  # all of it would take milliseconds to read
        for line in file:
            name, _, value = line.partition(":")
            fields[name.strip()] = value
            if name.strip() == "flags":
                break
    return fields
