"""Has Ray keep a worker ready for a deployment's next replica.

Name this module in RAY_preload_python_modules when a node starts. Each worker then imports what a
replica needs before it gets an actor, and each replica asks for one idle worker to follow it.
"""

from ray_ckpt.inputs import check
from ray_ckpt.serve import decorator, replica, shell
from ray_ckpt.serve.internals import ray_spares

__all__ = ["check", "decorator", "shell"]  # imported only to be ready

ray_spares.import_replica()
replica.after_start.append(ray_spares.ask_soon)
