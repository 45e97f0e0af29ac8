"""Encodes an exception as plain data, with its traceback and causes, to send it to another process.

Helper processes import this module as they start, so it imports slow modules only on first use.
"""

from __future__ import annotations

import os
import types

from ray_ckpt import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Frame = tuple[str, int, str, str]  # file, line number, function, source line
    Pickled = tuple[bytes, list[bytes]]
    # One item for the exception and one for each exception that led to it. An item has: our error
    # as plain data, or the text of any other; its pickle; its frames; and whether the next item is
    # its explicit cause.
    Failure = list[tuple[errors.PlainError | str, Pickled | None, list[Frame], bool]]

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_LONGEST_CHAIN = 8


def encode(
    error: BaseException, pickle: Callable[[BaseException], Pickled | None] = lambda _: None
) -> Failure:
    """Without a pickle, an exception that is not one of ours is decoded as a RuntimeError."""
    import traceback

    chain: Failure = []
    link: BaseException | None = error
    while link is not None and len(chain) < _LONGEST_CHAIN:
        text = "".join(traceback.format_exception_only(link)).strip()
        plain = link.to_plain() if isinstance(link, errors.CheckpointError) else text
        stack = traceback.extract_tb(link.__traceback__)
        # Leave out our own frames above the user's code.
        first = next((at for at, it in enumerate(stack) if not it.filename.startswith(_PACKAGE)), 0)
        frames = [(it.filename, it.lineno or 1, it.name, it.line or "") for it in stack[first:]]
        chain.append((plain, pickle(link), frames, link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def decode(failure: Failure) -> BaseException:
    earlier: Any = None
    for plain, pickled, frames, caused in reversed(failure):
        error = RuntimeError(plain) if isinstance(plain, str) else errors.from_plain(plain)
        if pickled:
            import pickle

            try:
                error = pickle.loads(pickled[0], buffers=pickled[1])
            except Exception as problem:
                error.add_note(f"Its type cannot be loaded in this process: {problem!r}")
        setattr(error, "__cause__" if caused else "__context__", earlier)
        earlier = error.with_traceback(_traceback(frames))
    return earlier  # type: ignore[no-any-return]


def _traceback(frames: list[Frame]) -> types.TracebackType | None:
    """Build a real traceback, because Ray and loggers show that but may drop notes and causes."""
    import linecache

    built = None
    for path, line, name, text in reversed(frames):
        if text and not linecache.getline(path, line).strip():  # only the sandbox has the file
            lines = list(linecache.getlines(path))
            lines += ["\n"] * (line - len(lines))
            lines[line - 1] = f"{text}\n"
            linecache.cache[path] = (0, None, lines, path)
        code = _blank.__code__.replace(co_filename=path, co_name=name, co_firstlineno=line)
        built = types.TracebackType(built, types.FunctionType(code, {})().gi_frame, -1, line)
    return built


def _blank() -> Iterator[None]:
    """A generator has a frame before it runs, so copies of this one supply the frames."""
    yield
