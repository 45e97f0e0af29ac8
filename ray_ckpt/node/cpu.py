"""Which CPUs can go on with a process that began on this one."""

import functools
import re

# What libraries choose their code by. The other flags vary with microcode and hypervisor.
_INSTRUCTIONS = re.compile(
    r"(avx|amx|s?sse|fma|bmi).*|f16c|v?aes|sha_ni|gfni|v?pclmulqdq|adx|abm|movbe|popcnt"
    r"|rdrand|rdseed|rtm"
)
# These add registers, or change how they are saved.
_REGISTERS = re.compile(r"avx|avx512f|amx_tile|apx.*|mpx|ospke|xsave.*")


def family() -> str:
    """What must be equal. glibc sizes its area for saved registers once, when a process starts.

    More registers would overrun that area, and each maker lays them out in its own way.
    """
    return " ".join([*_field("vendor_id"), *sorted(filter(_REGISTERS.fullmatch, _field("flags")))])


def instruction_sets() -> str:
    """What another CPU of the family must have. It may have more."""
    return " ".join(sorted(filter(_INSTRUCTIONS.fullmatch, _field("flags"))))


def _field(name: str) -> list[str]:
    return _first_processor().get(name, "").split()


@functools.cache
def _first_processor() -> dict[str, str]:
    fields = {}
    with open("/proc/cpuinfo") as file:  # reading all of a large machine's takes milliseconds
        for line in file:
            name, _, value = line.partition(":")
            fields[name.strip()] = value
            if name.strip() == "flags":
                break
    return fields
