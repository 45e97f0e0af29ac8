"""Notices torch's symmetric memory, which ranks share and the driver therefore cannot checkpoint.

Each server's own package turns off the uses that it can. Some models have others.
"""

import sys
import traceback
from typing import Any

from ray_ckpt.errors import NotCapturable
from ray_ckpt.inputs.inside import after_import

_users: list[str] = []  # the source file behind each use


def watch() -> None:
    """Call this in a rank before it loads the model."""
    if torch := sys.modules.get("torch"):
        _watch(torch)
    else:
        after_import.call("torch", _watch)


def refuse_if_used() -> None:
    if _users:
        raise NotCapturable(
            f"{_users[0]} made symmetric GPU memory, which the driver cannot checkpoint."
        )


def _watch(torch: Any) -> None:
    # Memory becomes shared in this method. Some callers go around torch's public function for it.
    memory_class = torch._C._distributed_c10d._SymmetricMemory
    original = memory_class.rendezvous

    def rendezvous(*args: Any, **kwargs: Any) -> Any:
        files = [frame.filename for frame in traceback.extract_stack()[:-1]]
        outside_torch = [name for name in files if not name.startswith(f"{torch.__path__[0]}/")]
        _users.append(outside_torch[-1])
        return original(*args, **kwargs)

    memory_class.rendezvous = staticmethod(rendezvous)
