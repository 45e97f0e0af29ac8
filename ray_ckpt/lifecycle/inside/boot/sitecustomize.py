"""Runs first in every Python process of an engine: its folder leads PYTHONPATH there.

The folder stays on sys.path, from which programs such as torch's compiler make their children's
PYTHONPATH.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    wanted = sys.version_info >= (3, 11) and "RAY_CKPT_RUN_DIR" in os.environ
    if wanted:
        # This interpreter may be another than the one that ray-ckpt is installed in.
        sys.path.insert(0, os.path.abspath(f"{here}/../../../.."))
        try:
            __import__("ray_ckpt")
        finally:
            del sys.path[0]
        from ray_ckpt.inputs.inside import recorder
        from ray_ckpt.lifecycle.inside import agent

        recorder.start()
        if hook := os.environ.get("RAY_CKPT_PROCESS_HOOK"):  # a function that the workload names
            from ray_ckpt.rpc import calls

            calls.find(hook)()

    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that we hide
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.path.insert(0, here)
        if wanted:
            agent.start()  # last, or the owner's first call would import things unrecorded


if __name__ == "sitecustomize":
    _start()
