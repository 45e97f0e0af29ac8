"""Exceptions as they cross between the owner and the engine, with type, traceback and cause."""

from __future__ import annotations

import linecache
import os
import pickle
import traceback
import types
from collections.abc import Iterator
from typing import Any

from ray_ckpt.engine.wire import Codec, Packed

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CHAIN_AT_MOST = 8


def pack_error(codec: Codec, error: BaseException) -> Packed:
    """Never fails: what cannot be pickled arrives as a RuntimeError with the same text."""
    chain: list[Any] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _CHAIN_AT_MOST:
        summary = "".join(traceback.format_exception_only(link)).strip()
        chain.append((_pickled(codec, link), summary, _frames(link), link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return codec.pack(chain)


def load_error(packed: Packed) -> BaseException:
    earlier: Any = None
    for pickled, summary, frames, caused in reversed(packed.load()):
        error: BaseException = RuntimeError(summary)
        try:
            if pickled:
                error = pickle.loads(pickled[0], buffers=pickled[1])
        except Exception as problem:
            error.add_note(f"Its type cannot be loaded in this process: {problem!r}")
        setattr(error, "__cause__" if caused else "__context__", earlier)
        earlier = error.with_traceback(_traceback(frames))
    return earlier  # type: ignore[no-any-return]


def _pickled(codec: Codec, error: BaseException) -> tuple[bytes, list[bytes]] | None:
    if isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit):
        return None  # the other process was not asked to end
    for form in (error, _Parts(error, vars(error)), _Parts(error, {})):
        try:
            packed = codec.pack(form)
            copy = packed.load()
            # An __init__ that formats its arguments would format them a second time.
            if form is not error or str(copy) == str(error):
                return b"".join(packed.chunks), [bytes(buffer) for buffer in packed.buffers]
        except Exception:
            continue
    return None


class _Parts:
    """Pickles as an exception that is put together without calling its `__init__`."""

    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self._parts = (type(error), error.args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._parts


def _assemble(cls: type[BaseException], args: tuple[Any, ...], state: Any) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


def _frames(error: BaseException) -> list[tuple[str, int, str, str]]:
    frames = traceback.extract_tb(error.__traceback__)
    first = next((at for at, it in enumerate(frames) if not it.filename.startswith(_OURS)), 0)
    return [(it.filename, it.lineno or 1, it.name, it.line or "") for it in frames[first:]]


def _traceback(frames: list[tuple[str, int, str, str]]) -> types.TracebackType | None:
    """Real frames, since Ray and loggers show those and may drop notes and causes."""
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
