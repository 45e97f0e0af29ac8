"""Makes Python's signal handlers run while the main thread is blocked.

They run only on the main thread. If the kernel gives a signal to another thread, or it comes just
before a blocking call, that call is not interrupted, and the handler waits until it returns.
"""

import functools
import os
import signal
import threading
import time

_INTERRUPT = signal.SIGURG  # ignored by default, so harmless after an exec
_DELAY = 0.05  # for the main thread to enter the call that it was about to make


@functools.cache
def install() -> None:
    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(_INTERRUPT, lambda *_: None)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=[received], name="ray-ckpt-signals", daemon=True).start()


def _watch(received: int) -> None:
    while numbers := os.read(received, 4096):
        if set(numbers) != {_INTERRUPT}:
            time.sleep(_DELAY)
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
