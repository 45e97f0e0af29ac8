"""Ctrl-C during a sleep or a wake leaves an Engine either awake or asleep, and usable."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ray_ckpt import Engine
from ray_ckpt.gpu.memory_save import MemorySave
from ray_ckpt.gpu.restore import Loader
from tests.gpu.programs import Buffers
from tests.support.waiting import eventually


class Streaming(Buffers):
    def endless(self):
        while True:
            yield


def interrupt(action, owner, step):
    """Run `action`, and press Ctrl-C when it has reached the method `step` of the class `owner`."""
    original = getattr(owner, step)

    def after_ctrl_c(*args):
        signal.raise_signal(signal.SIGINT)
        return original(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, after_ctrl_c)
        action()


def test_ctrl_c_leaves_an_engine_awake_or_asleep(simulated):
    with Engine.start(Streaming, mode="off") as engine:
        digest = engine.call("digest")

        def interrupt_the_wait_for_calls():
            eventually(lambda: not engine._may_call.is_set())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        with closing(engine.stream("endless")) as stream, ThreadPoolExecutor() as pool:
            next(stream)
            pool.submit(interrupt_the_wait_for_calls)
            with pytest.raises(KeyboardInterrupt):
                engine.suspend()
        assert "suspended" not in repr(engine)
        assert engine.call("digest") == digest

        interrupt(engine.suspend, MemorySave, "checkpoint")  # the memory is unmapped by then
        assert "suspended" in repr(engine)

        interrupt(engine.resume, Loader, "attach")
        assert "suspended" not in repr(engine)
        assert engine.call("digest") == digest
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
