"""Makes Ray keep a worker process ready for a deployment's next replica.

To use it, name this module in RAY_preload_python_modules when a node starts. Each worker then
imports what a replica needs before it is given an actor. Each replica that starts asks Ray for one
new idle worker, for the next replica to use.
"""

import importlib
import os

from ray_ckpt.inputs import check
from ray_ckpt.serve import decorator, replica, shell
from ray_ckpt.serve.internals import ray_spares

__all__ = ["check", "decorator", "shell"]  # imported now, to spare a start the time

ray_spares.import_replica()
replica.after_start.append(ray_spares.ask_soon)
if module := os.environ.get(ray_spares.ALSO_IMPORT):
    importlib.import_module(module)
