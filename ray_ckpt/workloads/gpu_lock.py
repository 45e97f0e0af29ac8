"""Lets one process at a time suspend or resume on a GPU.

Two resumes at once could both count on the same free memory, and one would then fail for good.
"""

import fcntl
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ray_ckpt import settings
from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.node import private


@contextmanager
def gpu_lock(env: Mapping[str, str]) -> Iterator[None]:
    """Lock the GPUs that are visible under `env`."""
    try:
        uuids = Devices(env).uuids
    except Unsupported:
        uuids = []
    folder = settings.cache_dir()
    with ExitStack() as locks:
        try:
            for uuid in sorted(uuids):
                private.make_folder(folder)
                fd = os.open(os.path.join(folder, f"{uuid}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
                locks.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:  # a model that could never wake would be worse
            logging.getLogger("ray_ckpt").warning(
                "Cannot lock the GPU in %s (%s). Resume one program at a time, or set "
                "RAY_CKPT_CACHE_DIR to a folder that can be written.",
                folder,
                error.strerror,
            )
        yield
