"""The helper process. It answers calls as the agent of a Python process would.

The owner calls `attach` once, and `end_step` after every other call. The helper is no part of a
snapshot, so the other process keeps what the steps have to remember.
"""

import ctypes as C
import marshal
import os
import sys
import threading
from contextlib import suppress

from ray_ckpt.gpu import owned_process, process
from ray_ckpt.gpu.helper.remote import RemoteProcess
from ray_ckpt.gpu.inside import steps  # noqa: F401 (it is imported before a restore waits for it)
from ray_ckpt.gpu.inside.state import state
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel

_FIRST_CALLED_IN_A_WAKE = """
    cuCheckpointProcessRestore cuMemImportFromShareableHandle cuMemGetAllocationPropertiesFromHandle
    cuMemRelease cuGetErrorName rc_alloc_map rc_alloc_let_go strlen
"""


def attach(pid: int, libraries: str, folder: Fds) -> None:
    process.work_on(RemoteProcess(f"/proc/self/fd/{os.dup(folder[0])}", pid, libraries))
    for name in _FIRST_CALLED_IN_A_WAKE.split():  # see rc_agent_find
        process.call("rc_agent_find", None, name.encode())
    if size := process.call_for_address("rc_agent_recall", None):
        process.call("rc_agent_recall", notes := C.create_string_buffer(size))
        vars(state).update(marshal.loads(notes.raw))


def end_step() -> None:
    assert isinstance(process.current, RemoteProcess)
    notes = marshal.dumps(vars(state))
    process.call("rc_agent_remember", notes, C.c_size_t(len(notes)))
    process.current.disconnect()


def main() -> None:
    sys.setswitchinterval(0.0005)  # a thread that waits for the GIL leaves the link idle
    owner = owned_process.channel_to_owner()
    threading.Thread(target=_answer, args=(owner,), daemon=True).start()
    owned_process.exit_with_owner(owner)


def _answer(owner: Channel) -> None:
    with suppress(EOFError, OSError):
        while True:
            calls.answer_next(owner)
