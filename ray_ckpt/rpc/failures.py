"""The one encoding of an exception that crosses between processes, with traceback and causes.

It is plain data. Helper processes import this module, so the rest is imported on first use.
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
    # For the exception and each cause: its class in ray_ckpt.errors or "", its text, its pickle,
    # its frames, and whether the next one is its explicit cause.
    Failure = list[tuple[str, str, Pickled | None, list[Frame], bool]]

_OURS = os.path.dirname(errors.__file__) + os.sep
_CHAIN_AT_MOST = 8


def encode(
    error: BaseException, pickle: Callable[[BaseException], Pickled | None] = lambda _: None
) -> Failure:
    """Without a pickle, our errors keep their type, and any other arrives as a RuntimeError."""
    import traceback

    chain: Failure = []
    link: BaseException | None = error
    while link is not None and len(chain) < _CHAIN_AT_MOST:
        ours = [kind.__name__ for kind in type(link).__mro__ if kind.__module__ == errors.__name__]
        text = str(link) if ours else "".join(traceback.format_exception_only(link)).strip()
        stack = traceback.extract_tb(link.__traceback__)
        first = next((at for at, it in enumerate(stack) if not it.filename.startswith(_OURS)), 0)
        frames = [(it.filename, it.lineno or 1, it.name, it.line or "") for it in stack[first:]]
        kind = ours[0] if ours else ""
        chain.append((kind, text, pickle(link), frames, link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def decode(failure: Failure) -> BaseException:
    earlier: Any = None
    for kind, text, pickled, frames, caused in reversed(failure):
        error: BaseException = getattr(errors, kind, RuntimeError)(text)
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
    """Real frames, since Ray and loggers show those and may drop notes and causes."""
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
    yield
