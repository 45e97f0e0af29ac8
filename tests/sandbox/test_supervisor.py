"""A process may end between the supervisor's listing it and acting on it, as pasta's does."""

import os
import signal
import subprocess

import psutil
import pytest

from ray_ckpt.node import process_settings
from ray_ckpt.sandbox.supervisor import main
from tests.support.waiting import eventually


@pytest.fixture
def engine(monkeypatch):
    """A stopped process, which is listed before one that has ended."""
    with subprocess.Popen(["true"]) as ended:
        pass
    with subprocess.Popen(["sleep", "600"]) as stopped:
        try:
            stopped.send_signal(signal.SIGSTOP)
            os.waitpid(stopped.pid, os.WUNTRACED)
            monkeypatch.setattr(main, "descendants", lambda _: [stopped.pid, ended.pid])
            yield psutil.Process(stopped.pid)
        finally:
            stopped.kill()


def test_a_restore_continues_the_other_processes(engine, monkeypatch, tmp_path):
    monkeypatch.setattr(main, "_skip_pids", lambda: 0)  # this PID namespace is not a sandbox
    supervisor, settings = main.Supervisor(), process_settings.read()
    supervisor.config, supervisor.run_dir = {"settings": settings}, str(tmp_path)
    supervisor.prepare_processes(engine.pid, settings, {}, [])
    supervisor.continue_processes([])
    eventually(lambda: engine.status() == psutil.STATUS_SLEEPING)


def test_a_capture_reads_the_limits_of_the_other_processes(engine):
    supervisor = main.Supervisor()
    supervisor.main = engine.pid
    assert supervisor.read_limits() == {engine.pid: process_settings.limits_of("self")}
