"""Judges, from the stacks that native/trace saved, whether initialisation needed each data file.

A file is needed if the user's code would have failed without it. It is optional if the user's code
checked for it first, or opened it where an error would be caught and not raised again.
"""

import dis
import functools
import os
from collections.abc import Iterable
from types import CodeType

from ray_ckpt.inputs.inside import callers, log

Stack = list[tuple[CodeType, int]]  # from the innermost frame, each with its instruction's offset

# These look at a path without letting their caller choose by whether it exists.
_NO_CHECKS = {"realpath", "_joinrealpath", "resolve", "makedirs", "mkdir", "getsize", "touch"}
_LOOKED, _OPENED, _LISTED = range(3)  # as in native/trace/trace.h
_ENDS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def log_verdicts(uses: Iterable[tuple[int, bytes, int, int, Stack]]) -> None:
    """Each use has its kind, the path, the file's device and inode, and the stack."""
    for use, path, device, inode, stack in uses:
        if verdict := _verdict(use, stack):
            log.write(verdict, f"{device}:{inode}")
        if verdict == log.NEEDED and _is_certain(os.fsdecode(os.path.basename(path)), stack):
            log.write(log.CERTAIN, f"{device}:{inode}")
    _instructions.cache_clear()
    _catches.cache_clear()


def _verdict(use: int, stack: Stack) -> bytes | None:
    depth = next((at for at, (code, _) in enumerate(stack) if _is_caller(code)), None)
    if depth is None:
        return None
    code, offset = stack[depth]
    is_direct = callers.is_own_file(code.co_filename)
    if is_direct and use != _OPENED:
        helpers = [inner for inner, _ in stack[:depth]]
        if any(helper.co_name in _NO_CHECKS for helper in helpers):
            return None
        if use == _LISTED or any("glob" in helper.co_name for helper in helpers):
            return log.LISTED_BY_USER
        if not _raises_if_false(code, offset):
            return log.OPTIONAL
    if any(_catches(*frame) for frame in stack if callers.is_own_file(frame[0].co_filename)):
        return log.OPTIONAL
    return log.NEEDED if is_direct else log.USED_BY_LIBRARY


def _is_certain(name: str, stack: Stack) -> bool:
    """Whether the user's code spells out this file's name, and has no way around opening it."""
    own = [frame for frame in stack if callers.is_own_file(frame[0].co_filename)]
    texts = (it for it in own[0][0].co_consts if isinstance(it, str))
    is_spelt_out = any(os.path.basename(text) == name for text in texts)
    return is_spelt_out and not any(_can_return(code, 0, offset) for code, offset in own)


def _is_caller(code: CodeType) -> bool:
    """The standard library only passes a call on, unless it is looking for a module."""
    return not callers.is_standard(code.co_filename) or "importlib._bootstrap" in code.co_filename


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [instruction for instruction in _instructions(code) if instruction.offset >= offset]


@functools.cache
def _catches(code: CodeType, offset: int) -> bool:
    """Whether the function could go on after an error at this instruction."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in entries:  # from the innermost handler outwards
        entry = next((it for it in entries if it.start <= offset < it.end), None)
        if entry is None:
            break
        offset = entry.target
        if any(it.opname == "WITH_EXCEPT_START" for it in _from(code, offset)[:2]):
            if "suppress" in code.co_names:
                return True
        elif _can_return(code, offset):
            return True
    return False


def _raises_if_false(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is as in `assert exists(p)` or `if not exists(p): raise`."""
    passes_on = ("CALL", "TO_BOOL", "EXTENDED_ARG")
    jump = next((it for it in _from(code, offset + 1) if it.opname not in passes_on), None)
    if jump and jump.opname.endswith("IF_FALSE"):
        return not _can_return(code, jump.argval)
    if jump and jump.opname.endswith("IF_TRUE"):
        return not _can_return(code, jump.offset + 1)
    return False


def _can_return(code: CodeType, offset: int, avoiding: int | None = None) -> bool:
    """Whether any path from this instruction reaches the function's end without raising.

    The path must not pass the instruction in which the offset `avoiding` lies.
    """
    starts = [offset]
    earlier = [it.offset for it in _instructions(code) if avoiding and it.offset <= avoiding]
    seen = set(earlier[-1:])
    while starts:
        for instruction in _from(code, starts.pop()):
            if instruction.offset in seen or instruction.opname in _RAISES:
                break
            seen.add(instruction.offset)
            if instruction.opname in _ENDS:
                return True
            if instruction.opcode in dis.hasjrel:
                starts.append(instruction.argval)
            if instruction.opname in _ALWAYS_JUMPS:
                break
    return False
