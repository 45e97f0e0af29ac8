"""Renews the generators that reseed after a fork, by making a copy look like a forked child.

They notice a fork in one of two ways: the kernel clears a marked page in the child, or their
pthread_atfork handler changes a variable. We make the same change to the copy's memory.
"""

import re
from collections.abc import Iterator, Sequence

from ray_ckpt.randomness import libraries
from ray_ckpt.randomness.draws import Action, Site
from ray_ckpt.randomness.dump import Area, DumpedProcess
from ray_ckpt.randomness.generator import Generator, Write

# Whole functions that add one to a variable or set it to one, as compilers write them. The first
# form names the variable, the second loads its address, and the third a pointer to it.
_ENTRY = rb"(?s)(?:\xf3\x0f\x1e\xfa)?"
_DIRECT = re.compile(
    _ENTRY + rb"(?:\xf0?\x83\x05(....)\x01|\xf0?\xff\x05(....)|\xc7\x05(....)\x01\0\0\0)(?=\xc3)"
)
_BY_ADDRESS = re.compile(_ENTRY + rb"\x48\x8d\x05(....)(?=(?:\x83\0\x01|\xff\0)\xc3)")
_BY_POINTER = re.compile(_ENTRY + rb"\x48\x8b\x05(....)(?=(?:\x83\0\x01|\xff\0)\xc3)")


def wiped_pages(process: DumpedProcess, sites: Sequence[Site]) -> Iterator[Generator]:
    """Memory that the kernel would clear for the child of a fork.

    The state of the vDSO's getrandom is droppable: the kernel may clear it at any time. BoringSSL,
    AWS-LC and s2n mark a page with MADV_WIPEONFORK. Code that took no entropy has marked its
    memory for another reason, so that memory is kept.
    """
    seeded = {site.path for site in sites if site.took_entropy}
    markers = {site.detail: site.path for site in sites if site.action == Action.MARKED_FOR_WIPE}
    for area in process.areas:
        if area.is_droppable:
            yield Generator("", _clear(process, area.start, area.end))
        elif area.is_wiped_on_fork:
            for path, start, end in _marked_parts(area, markers):
                if path in seeded and not libraries.is_nvidia(path):
                    yield Generator(path, _clear(process, start, end))


def handlers(process: DumpedProcess, sites: Sequence[Site]) -> Iterator[Generator]:
    """Has the effect of a generator's pthread_atfork handler, without running any code."""
    for site in sites:
        if site.action != Action.WATCHES_FORKS or not libraries.counts_forks(site.path):
            continue
        if variable := _changed_variable(process, site):
            value = int.from_bytes(process.read(variable, 4), "little") + 1
            yield Generator(site.path, [Write(variable, 4, value.to_bytes(4, "little"))])


def _changed_variable(process: DumpedProcess, handler: Site) -> int | None:
    for form in (_DIRECT, _BY_ADDRESS, _BY_POINTER):
        if code := form.match(handler.code):
            # The operand is relative to the end of its instruction.
            distance = int.from_bytes(next(filter(None, code.groups())), "little", signed=True)
            operand = handler.detail + code.end() + distance
            if form is _BY_POINTER:
                return int.from_bytes(process.read(operand, 8), "little")
            return operand
    return None


def _marked_parts(area: Area, markers: dict[int, str]) -> Iterator[tuple[str, int, int]]:
    """The kernel merges neighbouring areas, which different libraries may have marked."""
    starts = sorted(start for start in markers if area.start <= start < area.end)
    for start, end in zip(starts, [*starts[1:], area.end], strict=False):
        yield markers[start], start, end


def _clear(process: DumpedProcess, start: int, end: int) -> list[Write]:
    return [Write(part.address, part.size, bytes(part.size)) for part in process.stored(start, end)]
