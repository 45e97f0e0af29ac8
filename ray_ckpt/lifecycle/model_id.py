"""Says which snapshots are versions of one model, so that `gc --keep` can count them together.

Whatever could choose a model makes it another one: an argument, a flag, a variable, the kind of
node. Only the parts that are listed here make a new version. A part that is missing from the list
costs disk space, while one that is wrongly on it could cost a model its only snapshot.
"""

import os
import sys

from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.start import Start

_VERSION_PARTS = {
    # The software.
    "ray-ckpt version",
    "ray-ckpt code",
    "launcher code",
    "Python",
    "NVIDIA driver",
    "SGLang",
    "vLLM",
    "class source",
    "program's target",
    # How the snapshot is taken.
    "version",
    "ignore",
    "network",
    "warm-up file",
    "--snapshot-warmup",
}


def model_id(start: Start, inputs: Inputs) -> str:
    parts = {}
    for name, value in start.identity.items():
        if name.startswith("depends_on "):  # its name has the location, and its value the content
            parts[name] = ""
        elif name not in _VERSION_PARTS:
            parts[name] = value
    for name, digest in inputs.variables.digests.items():
        parts[f"variable {name}"] = digest.hex()
    if "class" in start.identity:
        parts |= _origin_of_class(start)
    return start.repository.public_digest(ascii(sorted(parts.items())))


def _origin_of_class(start: Start) -> dict[str, str]:
    """What tells apart two classes that have the same module name and class name."""
    name, launch = start.identity["class"], start.launch
    parts = {}
    # Ray unpacks each version of a working_dir into a folder with another name.
    if launch.inside(launch.cwd) == launch.cwd:
        parts["working folder"] = launch.cwd
    if name.startswith("__main__.") and not start.workload.application:
        parts["script"] = ascii([os.path.abspath(sys.argv[0]), *sys.argv[1:]])
    if "<locals>" in name:  # a function made the class, and its source covers that one's arguments
        parts["class source"] = start.identity.get("class source", "")
    return parts
