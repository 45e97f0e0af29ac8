"""Judges whether initialisation needed each data file, from the stacks that native/trace saved.

Each use of a file gets at most one of the first four verdicts. inputs/necessity.py combines them.

NEEDED           The user's code opened the file, and would have failed without it.
OPTIONAL         The user's code checked for it, or would have caught the error and gone on.
LISTED_BY_USER   The user's code listed or globbed it.
USED_BY_LIBRARY  A library used it, so we cannot tell what its absence would do.
CERTAIN          It is NEEDED, and the user's code always opens it, by its literal name.
"""

import dis
import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from types import CodeType

from ray_ckpt.inputs.inside import callers, log

Stack = list[tuple[CodeType, int]]  # from the innermost frame, each with its instruction's offset

_LOOKED, _OPENED, _LISTED = range(3)  # `enum use` in native/trace/trace.h
# Names of functions, in any library, that return False for an absent path and do not raise.
_CHECKS = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
_LISTINGS = {"glob", "iglob", "rglob", "_iglob", "walk", "_walk", "ls", "find"}
_ENDS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_EXITS = ("exit", "_exit")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")

_suppressors = {"suppress"}  # the names of context managers that may swallow an error


def log_verdicts(
    uses: Mapping[tuple[int, bytes, int, int, int], Stack], own_code: Iterable[CodeType]
) -> None:
    """A use is its kind, the path, the file's device and inode, and a digest of its stack."""
    _suppressors.update(filter(None, map(_name_as_suppressor, own_code)))
    _catches.cache_clear()
    for (use, path, device, inode, _), stack in uses.items():
        if verdict := _verdict(use, stack):
            log.write(verdict, f"{device}:{inode}")
        if verdict == log.NEEDED and _is_certain(os.fsdecode(os.path.basename(path)), stack):
            log.write(log.CERTAIN, f"{device}:{inode}")
    _instructions.cache_clear()
    _catches.cache_clear()


def _verdict(use: int, stack: Stack) -> bytes | None:
    """The verdict on one use of a file, or None if it does not show whether the file is needed."""
    own = [frame for frame in stack if callers.is_own_file(frame[0].co_filename)]
    inner = stack[: stack.index(own[0])] if own else stack
    # skip our hooks
    inner = [frame for frame in inner if not callers.is_ours(frame[0].co_filename)]
    if any("importlib._bootstrap" in code.co_filename for code, _ in inner[:1]):
        return None  # the search for a module
    is_direct = bool(own) and all(callers.is_standard(code.co_filename) for code, _ in inner)
    if own and use != _OPENED:
        called = inner[-1][0].co_name if inner else ""
        if called in _LISTINGS or (is_direct and use == _LISTED):
            return log.LISTED_BY_USER
        is_check = called in _CHECKS or (not inner and "access" in own[0][0].co_names)
        if is_check and not _raises_if_false(*own[0]):
            return log.OPTIONAL
    # The standard library skips some absent files by itself, as ConfigParser.read does.
    handlers = [*inner, *own] if is_direct and use == _OPENED else own
    if any(_catches(*frame) for frame in handlers):
        return log.OPTIONAL
    if _is_detached(stack):
        return None
    if is_direct:
        return log.NEEDED if use == _OPENED else None
    return log.USED_BY_LIBRARY


def _is_detached(stack: Stack) -> bool:
    """Whether the stack is of a separate thread or task, whose error need not end the start."""
    is_in_thread = bool(stack) and stack[-1][0].co_filename.endswith("/threading.py")
    if is_in_thread and not any(callers.is_ours(code.co_filename) for code, _ in stack):
        return True
    coroutines = [at for at, (it, _) in enumerate(stack) if it.co_flags & inspect.CO_COROUTINE]
    if not coroutines or not callers.is_own_file(stack[coroutines[-1]][0].co_filename):
        return False
    # The error of asyncio.run(main()) does reach its caller.
    name = stack[coroutines[-1]][0].co_name
    outer = [it for it, _ in stack[coroutines[-1] + 1 :] if callers.is_own_file(it.co_filename)]
    return not (outer and name in outer[0].co_names)


def _is_certain(name: str, stack: Stack) -> bool:
    """Whether the user's code has this file's name as a literal, and cannot return before it."""
    own = [frame for frame in stack if callers.is_own_file(frame[0].co_filename)]
    texts = (it for it in own[0][0].co_consts if isinstance(it, str))
    is_spelt_out = any(os.path.basename(text) == name for text in texts)
    return is_spelt_out and not any(_can_return(code, 0, offset) for code, offset in own)


def _name_as_suppressor(code: CodeType) -> str | None:
    """The name of the context manager that this code belongs to, if it may swallow an error."""
    if code.co_name in ("__exit__", "__aexit__"):
        return code.co_qualname.split(".")[-2:][0]
    if not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return None
    yields = (it.offset for it in _instructions(code) if it.opname == "YIELD_VALUE")
    return code.co_name if any(_catches(code, offset) for offset in yields) else None


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _instructions_from(code: CodeType, offset: int) -> list[dis.Instruction]:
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
        if any(it.opname == "WITH_EXCEPT_START" for it in _instructions_from(code, offset)[:2]):
            if not _suppressors.isdisjoint(code.co_names):
                return True
        elif _can_return(code, offset):
            return True
    return False


def _raises_if_false(code: CodeType, offset: int) -> bool:
    """Whether the code raises if the call at `offset` is false, as in `assert exists(p)`."""
    passes_on = ("CALL", "TO_BOOL", "EXTENDED_ARG")
    jump = next(
        (it for it in _instructions_from(code, offset + 1) if it.opname not in passes_on), None
    )
    if jump and jump.opname.endswith("IF_FALSE"):
        return not _can_return(code, jump.argval)
    if jump and jump.opname.endswith("IF_TRUE"):
        return not _can_return(code, jump.offset + 1)
    return False


def _can_return(code: CodeType, offset: int, avoiding: int | None = None) -> bool:
    """Whether the function can get from `offset` to its end without raising or exiting.

    It must do so without running the instruction that contains the offset `avoiding`.
    """
    starts = [offset]
    earlier = [it.offset for it in _instructions(code) if avoiding and it.offset <= avoiding]
    seen = set(earlier[-1:])
    while starts:
        for instruction in _instructions_from(code, starts.pop()):
            if instruction.offset in seen or instruction.opname in _RAISES:
                break
            if instruction.opcode in dis.hasname and instruction.argval in _EXITS:
                break
            seen.add(instruction.offset)
            if instruction.opname in _ENDS:
                return True
            if instruction.opcode in dis.hasjrel:
                starts.append(instruction.argval)
            if instruction.opname in _ALWAYS_JUMPS:
                break
    return False
