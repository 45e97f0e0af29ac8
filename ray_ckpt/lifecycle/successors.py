"""What follows a failed restore: the key's other snapshots, and then a successor.

Nothing is removed, since the snapshot may still work on other nodes. So a pool with two kernels
ends up with two snapshots, and each node finds its own.
"""

import time

from ray_ckpt.errors import ConfigError, EngineDied, RestoreFailed
from ray_ckpt.lifecycle import lookup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.restore import start_restored
from ray_ckpt.lifecycle.start import Start, log
from ray_ckpt.node import notes

# At most one successor in this time for the whole fleet, however many replicas fail to restore.
INTERVAL_SECONDS = 3600
_ATTEMPTS = 3
_DAY = 86400


def restore_any(start: Start) -> Replica:
    """If no snapshot restores, raises the first failure."""
    errors: list[Exception] = []
    for _ in range(_ATTEMPTS):
        known = len(start.attempted)
        try:
            replica = start_restored(start)
        except ConfigError:
            raise
        except Exception as error:
            errors.append(error)
            if len(start.attempted) == known:
                break
        else:
            # Another one works here, so this node need not try those again soon.
            for manifest, why in zip(start.attempted.values(), errors, strict=True):
                log.warning("Restored another snapshot, since %s failed: %s", manifest.id, why)
                notes.remember(lookup.failure_topic(start, manifest), str(why), _DAY)
            return replica
    # A failure of the store or of this node's resources leaves open whether another would work.
    is_open = len(errors) > len(start.attempted) and not isinstance(errors[-1], RestoreFailed)
    raise errors[-1 if is_open else 0]


def is_due(start: Start) -> bool:
    """Whether to capture a successor. If it is too early, the start's reason says so."""
    if not (start.failed and isinstance(start.reason, RestoreFailed | EngineDied)):
        return False
    made = [manifest.created for manifest in start.failed.values() if manifest.replaces]
    wait = INTERVAL_SECONDS - abs(time.time() - max(made, default=0))
    if wait <= 0 or start.options.publishing:
        return True
    start.reason = type(start.reason)(
        f"{start.reason} (It already replaces a snapshot that failed. Another is captured in "
        f"{wait // 60 + 1:.0f} minutes, or now by a build job.)"
    )
    return False
