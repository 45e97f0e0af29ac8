"""Gives the engine its credentials just before it serves, so that no snapshot contains them."""

import os
import sys
from typing import Any

from ray_ckpt.inputs.revisions import offline
from ray_ckpt.node.process_settings import set_variables


def set_environment(env: dict[str, str | None]) -> None:
    set_variables(env)
    # huggingface_hub reads these two when it is imported.
    constants: Any = sys.modules.get("huggingface_hub.constants")
    if constants is not None:
        constants.HF_HUB_OFFLINE = offline(dict(os.environ))
        constants.HF_TOKEN_PATH = env["HF_TOKEN_PATH"] or os.path.join(constants.HF_HOME, "token")
