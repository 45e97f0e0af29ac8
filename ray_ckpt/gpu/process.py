"""The process whose GPU state the code of inside/ works on, and calls to its C functions.

That is normally the process in which the code runs. For a program that is not Python, the code runs
in a helper, which calls `work_on` so that every call here goes to the program's native agent.
"""

import ctypes as C
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray_ckpt.errors import Unsupported
from ray_ckpt.native import library_path

GLOBAL = ""  # as a library: the C library, and those that are preloaded
DRIVER = "driver"  # any other name is that of one of our own libraries


class Descriptor(int):
    """An argument that is a file descriptor. The function must not keep it."""


class NoSuchFunction(Exception):
    pass


class OwnProcess:
    is_own = True

    def __init__(self) -> None:
        self._functions: dict[tuple[str, str], Callable[..., int]] = {}

    def pid(self) -> int:
        """As the process itself knows it."""
        return os.getpid()

    def outer_pid(self) -> int:
        """As this code's /proc knows it."""
        return os.getpid()

    def call(self, library: str, name: str, args: tuple[object, ...]) -> int:
        """Returns all 64 bits of the result."""
        if not (function := self._functions.get((library, name))):
            if not (address := _address_of(library, name)):
                raise NoSuchFunction(name)
            function = C.CFUNCTYPE(C.c_int64, use_errno=True)(address)
            self._functions[library, name] = function
        return function(*args)

    def use_lasting_thread(self) -> None:
        """From now on, this thread's calls all run on one thread, which lives with the process."""


current = OwnProcess()


def work_on(process: OwnProcess) -> None:
    global current
    current = process


def call(name: str, *args: object, library: str = GLOBAL) -> int:
    """Call a function that returns an int. It takes arguments and sets errno as with ctypes."""
    return C.c_int(current.call(library, name, args)).value


def call_for_address(name: str, *args: object, library: str = GLOBAL) -> int:
    """The same for a function that returns a pointer or a size."""
    return current.call(library, name, args)


def has(name: str) -> bool:
    """Whether a preloaded library has this function."""
    return bool(call_for_address("dlsym", None, name.encode()))


def read(address: int, size: int) -> bytes:
    data = C.create_string_buffer(size)
    call("memcpy", data, C.c_void_p(address), C.c_size_t(size))
    return data.raw


def read_text(address: int) -> str:
    return os.fsdecode(read(address, call_for_address("strlen", C.c_void_p(address))))


@contextmanager
def copied(size: int, content: Callable[[int], bytes]) -> Iterator[int]:
    """Yield the address of temporary memory, which has the `content` for that address."""
    if not (address := call_for_address("malloc", C.c_size_t(size))):
        raise MemoryError
    try:
        call("memcpy", C.c_void_p(address), content(address), C.c_size_t(size))
        yield address
    finally:
        call("free", C.c_void_p(address))


def folder() -> str:
    """Its folder in /proc."""
    return "/proc/self" if current.is_own else f"/proc/{current.outer_pid()}"


def outer_pid() -> int:
    return current.outer_pid()


def name() -> str:
    with open(f"{folder()}/comm", errors="replace") as comm:
        return f"process {current.pid()} ({comm.read().strip()})"


def _address_of(library: str, name: str) -> int | None:
    if library != DRIVER:
        function = getattr(C.CDLL(library_path(library) if library else None), name, None)
        return C.cast(function, C.c_void_p).value  # type: ignore[arg-type]
    try:
        driver = C.CDLL("libcuda.so.1")
    except OSError as error:
        raise Unsupported(f"Cannot load the NVIDIA driver ({error}).", fix="Install it.") from None
    # The allocator library would make our calls wait at its gate, and move our buffers in a sleep.
    if has("rc_driver_function"):
        return call_for_address("rc_driver_function", name.encode())
    return C.cast(getattr(driver, name, None), C.c_void_p).value  # type: ignore[arg-type]
