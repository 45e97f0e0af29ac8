"""A deployment to try autoscaling with. From this folder: serve run autoscaling.yaml"""

import asyncio
import time

from ray import serve
from starlette.requests import Request

from ray_ckpt import CheckpointMixin, checkpointable


@serve.deployment
@checkpointable
class Model(CheckpointMixin):
    def __init__(self, load_s: float) -> None:
        time.sleep(load_s)  # stands in for imports and weights

    async def __call__(self, request: Request) -> dict[str, str]:
        await asyncio.sleep(1)
        return {"origin": self.checkpoint_info.origin}


def build(args: dict[str, float]) -> serve.Application:
    return Model.bind(args.get("load_s", 10))  # type: ignore[attr-defined, no-any-return]
