"""A lock on GPUs between all of this user's programs that sleep and wake.

A wake checks that enough memory is free, and cannot be tried again if the driver then finds too
little. So a wake locks its GPUs exclusively. A sleep that fails takes back what it had freed, so no
wake may use that memory before the sleep is over. Any number of sleeps can share the lock.
"""

import fcntl
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ray_ckpt import settings
from ray_ckpt.gpu import devices
from ray_ckpt.node import private


@contextmanager
def gpu_lock(env: Mapping[str, str], *, exclusive: bool) -> Iterator[None]:
    """Lock the GPUs that are visible under `env`."""
    gpus = devices.find(env)
    folder = settings.cache_dir()
    with ExitStack() as locks:
        try:
            for uuid in sorted(gpus.uuids if gpus else []):
                private.make_folder(folder)
                fd = os.open(os.path.join(folder, f"{uuid}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
                locks.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        except OSError as error:  # go on without the lock, or the model could never wake
            logging.getLogger("ray_ckpt").warning(
                "Cannot lock the GPU in %s (%s). Resume one program at a time, or set "
                "RAY_CKPT_CACHE_DIR to a folder that can be written.",
                folder,
                error.strerror,
            )
        yield
