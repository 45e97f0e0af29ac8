"""Calls over a Channel. The caller names a function by the function itself, so mypy checks them.

Arguments and results are plain data. To pass file descriptors, one of the arguments may be `Fds`.
The result may be `Fds` too, or a tuple that contains one.
"""

from __future__ import annotations

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.rpc import failures
from ray_ckpt.rpc.channel import Channel, DescriptorsLost, close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ray_ckpt.rpc.peer import Args, T


class ConnectionLost(EngineDied):
    """The other process ended, or closed the connection, before it replied to a call."""


class CallTimedOut(EngineDied):
    """The other process did not reply in time. It still may, so do not use the channel again."""


class Fds(list[int]):
    """Descriptors to copy into the other process.

    A called function's copies are closed when it returns, so it duplicates those that it keeps.
    Descriptors in a result pass to the caller.
    """


class Unimported:
    """Stands in for a module whose functions we call in another process, to save its import.

    Import the real module under TYPE_CHECKING, and assign this to the same name otherwise.
    """

    def __init__(self, module: str, name: str = "") -> None:
        self.__module__, self.__name__ = module, name

    def __getattr__(self, name: str) -> Unimported:
        # Python probes objects for special names, and must not find any here. For example, a class
        # that has one of these objects as an attribute would seem to have an abstract method.
        if name.startswith("__"):
            raise AttributeError(name)
        return Unimported(self.__module__, name)


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__name__}"


def call(
    channel: Channel,
    function: Callable[[*Args], T] | Callable[[Any, *Args], T],
    *args: *Args,
    callee: str,
    timeout: float | None = None,
    meanwhile: Callable[[], object] = lambda: None,
    with_traceback: bool = False,
) -> T:
    """Run a function or a method in the process at the other end, and return its result.

    `callee` names that process in error messages. `meanwhile` runs here after the call has been
    sent, and `timeout` counts from its end. If there is no reply, this raises ConnectionLost or
    CallTimedOut. A CheckpointError from the function is raised with its own type. Any other error
    becomes a CheckpointError, whose message includes the traceback if `with_traceback` is set.
    """
    step = f"the step '{function.__name__}'"
    result: T

    def no_reply(problem: Exception) -> CheckpointError:
        if isinstance(problem, DescriptorsLost):
            return CheckpointError(f"{callee} failed at {step}: {problem}")
        if isinstance(problem, TimeoutError) and timeout is not None:
            return CallTimedOut(f"{callee} did not finish {step} in {timeout:g} s")
        return ConnectionLost(f"{callee} ended during {step}")

    try:
        send_call(channel, function, args)
    except OSError as problem:
        raise no_reply(problem) from None
    meanwhile()  # an OSError of this function says nothing about the other process
    try:
        error, result = receive_reply(channel, timeout)
    except (EOFError, OSError) as problem:
        raise no_reply(problem) from None
    if error is None:
        return result
    if isinstance(error, CheckpointError):
        raise error
    detail = str(error)
    if with_traceback:
        import traceback

        detail += "\n" + "".join(traceback.format_exception(error))
    raise CheckpointError(f"{callee} failed at {step}: {detail}")


def send_call(channel: Channel, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    plain, fds = _without_fds(args)
    channel.send((name_of(function), plain), fds)


def receive_reply(channel: Channel, timeout: float | None) -> tuple[BaseException | None, Any]:
    """Return the called function's error and its result. Only connection errors are raised."""
    (failure, result), fds = channel.receive(timeout)
    if failure:  # no reply of ours has a pickle, and the other process may be another user's
        return failures.decode([(it[0], None, it[2], it[3]) for it in failure]), None
    return None, _with_fds(result, fds)


def run_next(channel: Channel, receiver: object, timeout: float | None = None) -> None:
    """Receive one call, run that method of `receiver`, and send no reply."""
    (name, args), fds = channel.receive(timeout)
    try:
        getattr(receiver, name.partition(":")[2])(*_with_fds(args, fds))
    finally:
        close_all(fds)


def answer_next(channel: Channel, receiver: object = None) -> None:
    """Receive one call, run it and reply. It names a method of `receiver`, or else a function."""
    try:
        (name, args), fds = channel.receive()
    except DescriptorsLost as error:
        return channel.send((failures.encode(error), None))
    failure = result = None
    try:
        function = getattr(receiver, name.partition(":")[2]) if receiver else find(name)
        result = function(*_with_fds(args, fds))
    except BaseException as error:
        failure = failures.encode(error)
    finally:
        close_all(fds)
    plain, returned = _without_fds(result)
    try:
        channel.send((failure, plain), returned)
    finally:
        close_all(returned)


def find(name: str) -> Any:
    """Import and return the function that `name_of` named."""
    module, _, attribute = name.partition(":")
    return getattr(__import__(module, fromlist=[attribute]), attribute)


def _without_fds(value: Any) -> tuple[Any, Sequence[int]]:
    """Replace the Fds in a value with an Ellipsis, since descriptors travel beside the message."""
    if isinstance(value, Fds):
        return ..., value
    for at, item in enumerate(value if type(value) is tuple else ()):
        if isinstance(item, Fds):
            return (*value[:at], ..., *value[at + 1 :]), item
    return value, ()


def _with_fds(value: Any, fds: list[int]) -> Any:
    """Put received descriptors back where `_without_fds` left an Ellipsis."""
    if type(value) is tuple:
        return tuple(Fds(fds) if item is ... else item for item in value)
    return Fds(fds) if value is ... else value
