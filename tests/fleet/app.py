import os

from ray import serve

from ray_ckpt import CheckpointMixin, checkpointable


@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
@checkpointable
class Model(CheckpointMixin):
    def __init__(self):
        self.token = os.urandom(8).hex()

    def __call__(self):
        info = self.checkpoint_info
        return info.origin, info.tier, self.token, os.environ["RAY_CKPT_CACHE_DIR"]


app = Model.bind()
