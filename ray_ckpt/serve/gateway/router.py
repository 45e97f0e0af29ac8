"""A Serve request router that sends each call to the replica that its caller has named.

dispatch.py makes the choice. A router could not, since it must not make one request wait while
others are routed. Serve pickles this module's code, so it imports only Ray at the top.
"""

import time
from typing import Any

from ray.serve.request_router import (
    FIFOMixin,
    MultiplexMixin,
    PendingRequest,
    RequestRouter,
    RunningReplica,
)

# After this time, a call goes to another replica if its own is full or does not answer.
PATIENCE_SECONDS = 5


class NamedReplicaRouter(FIFOMixin, MultiplexMixin, RequestRouter):
    """The replica's id is the call's `multiplexed_model_id`.

    The two mixins make Serve give the chosen replica to a waiting call that has the same such id.
    Ray 2.55 still hands a call to another replica now and then, so the replicas check the id.
    """

    def initialize_state(self, **kwargs: Any) -> None:
        from ray_ckpt.serve.gateway import reports

        reports.routing_stats = self._routing_stats

    def _routing_stats(self) -> dict[str, dict[str, Any]]:
        replicas = list(self.curr_replicas.values())  # another thread may change the dict
        return {it.replica_id.unique_id: it.routing_stats or {} for it in replicas}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        # A fixed order keeps the calls that name no running replica together.
        ranks = [[it] for it in sorted(candidate_replicas, key=lambda it: it.replica_id.unique_id)]
        if pending_request is None:
            return ranks
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.metadata.multiplexed_model_id
        named = [it for it in candidate_replicas if it.replica_id.unique_id == wanted]
        if named and time.time() < pending_request.created_at + PATIENCE_SECONDS:
            return [named]
        return [named, *ranks]
