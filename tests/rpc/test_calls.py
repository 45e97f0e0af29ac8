import errno
import os
import resource
import socket
import traceback
from contextlib import closing
from functools import partial

import pytest

from ray_ckpt.errors import CheckpointError, Damaged
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel


def call(function, *args):
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs):
        calls.send_call(ours, function, args)
        calls.answer_next(theirs)
        return calls.receive_reply(ours, 5)


def copy_into_new_file(label, source):
    fd = os.memfd_create("copy")
    os.write(fd, os.pread(source[0], 100, 0))
    return label, Fds([fd])


class VeryDamaged(Damaged):
    pass


def fail(ours):
    try:
        {}["missing"]
    except KeyError as cause:
        raise (VeryDamaged if ours else ZeroDivisionError)("a chunk") from cause


def test_descriptors_travel_both_ways_and_none_leaks():
    before = os.listdir("/proc/self/fd")
    with open(__file__, "rb") as file:
        error, (label, (fd,)) = call(copy_into_new_file, "label", Fds([file.fileno()]))
        assert (error, label, os.pread(fd, 100, 0)) == (None, "label", file.read(100))
    os.close(fd)
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    ("ours", "kind", "text"),
    [(True, Damaged, "a chunk"), (False, RuntimeError, "ZeroDivisionError: a chunk")],
)
def test_an_error_keeps_its_kind_its_traceback_and_its_cause(ours, kind, text):
    error, _ = call(fail, ours)
    assert (type(error), str(error)) == (kind, text)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert "missing" in str(error.__cause__)


@pytest.mark.parametrize(
    ("is_ours", "behaviour", "kind", "text"),
    [
        (True, calls.answer_next, Damaged, "a chunk"),
        (
            False,
            calls.answer_next,
            CheckpointError,
            "the helper failed at the step 'fail': ZeroDivisionError: a chunk",
        ),
        (True, Channel.close, calls.ConnectionLost, "the helper ended during the step 'fail'"),
        (
            True,
            Channel.receive,
            calls.CallTimedOut,
            "the helper did not finish the step 'fail' in 0.01 s",
        ),
    ],
)
def test_a_call_that_fails_names_the_process_and_the_step(is_ours, behaviour, kind, text):
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs), pytest.raises(CheckpointError) as raised:
        calls.call(
            ours,
            fail,
            is_ours,
            callee="the helper",
            timeout=0.01,
            meanwhile=lambda: behaviour(theirs),
        )
    assert (raised.type, str(raised.value)) == (kind, text)


def return_unpassable():
    return Fds([os.open(__file__, os.O_RDONLY)])


def test_descriptors_that_cannot_be_passed_fail_one_call_and_not_the_connection(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))

    ours, theirs = map(Channel, socket.socketpair())
    run = partial(calls.call, ours, callee="it", meanwhile=lambda: calls.answer_next(theirs))
    with closing(ours), closing(theirs), open(__file__, "rb") as file:
        with_file = (copy_into_new_file, "label", Fds([file.fileno()] * 300))
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "sendmsg", refuse)
            for arguments in (with_file, (return_unpassable,)):
                with pytest.raises(CheckpointError, match="Too many references") as raised:
                    run(*arguments)
                assert raised.type is CheckpointError
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 99, limits[1])
        )
        try:
            with pytest.raises(CheckpointError, match="ulimit -n"):
                run(*with_file)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        label, (fd,) = run(*with_file)
        os.close(fd)
        assert label == "label"


def test_an_error_of_the_caller_s_own_work_is_not_blamed_on_the_other_process():
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs), pytest.raises(FileNotFoundError):
        calls.call(ours, fail, True, callee="it", meanwhile=lambda: os.stat(""))
