"""Starts the recording of inputs, and the agent, in every Python process of an engine.

Python imports this module at start-up, because its folder is first on the engine's PYTHONPATH. The
folder stays on sys.path afterwards, since programs such as torch's compiler build their children's
PYTHONPATH from sys.path.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    wanted = sys.version_info >= (3, 11) and "RAY_CKPT_RUN_DIR" in os.environ
    if wanted:
        # ray-ckpt may not be installed for this interpreter, so import it by its path.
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
        __import__(__name__)  # any other sitecustomize, which Python would have run but for ours
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.path.insert(0, here)
        if wanted:
            # Start it last, or the owner's first call could import modules before all is set up.
            agent.start()


if __name__ == "sitecustomize":
    _start()
