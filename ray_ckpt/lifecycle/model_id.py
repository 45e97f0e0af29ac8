"""Says which snapshots are versions of one model, so that `gc --keep` can count them together.

Two snapshots are versions of one model only if they differ in nothing but the parts of the lookup
key that are listed here. Any other difference, such as an argument, a flag, a variable or the kind
of node, could select another model. If a part is missing from the list, gc keeps too much. If a
part is wrongly on it, gc could delete a model's only snapshot.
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
    """Return a digest that is the same for all versions of one model."""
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
    """Return what tells apart two classes that have the same module name and class name."""
    name = start.identity["class"]
    launch = start.launch
    parts = {}
    # The folder does not count if it is Ray's working_dir, whose name differs for each version.
    if launch.inside(launch.cwd) == launch.cwd:
        parts["working folder"] = launch.cwd
    if name.startswith("__main__.") and not start.workload.application:
        parts["script"] = ascii([os.path.abspath(sys.argv[0]), *sys.argv[1:]])
    # If a function made the class, the digest of its source covers that function's arguments.
    if "<locals>" in name:
        parts["class source"] = start.identity.get("class source", "")
    return parts
