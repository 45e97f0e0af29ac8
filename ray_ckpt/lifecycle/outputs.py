"""Keeps a copy of each file that initialisation wrote (an "output") in the snapshot.

A restored copy may expect those files, so a restore writes the ones that this node lacks.
"""

import os
from contextlib import closing
from functools import partial

from ray_ckpt.criu.packing import PackedFile, Packer, Unpacker
from ray_ckpt.errors import RestoreFailed
from ray_ckpt.inputs import outputs
from ray_ckpt.inputs.check import moves
from ray_ckpt.inputs.digests import Digests
from ray_ckpt.inputs.errors import changed
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.state import State
from ray_ckpt.snapshot.blobs import BlobSink
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.snapshot.manifest import Blob


def pack(
    inputs: Inputs, launch: Launch, sink: BlobSink
) -> tuple[dict[int, PackedFile], list[Blob]]:
    """Write the files to `sink`. Return where each lies, by its index in `inputs.outputs`."""
    places = enumerate(zip(inputs.outputs, outputs.paths_now(inputs, launch, {}), strict=True))
    files = [(at, it, path) for at, (it, path) in places if it.size and it.can_put_back]
    if not files:
        return {}, []
    entries = {}
    with closing(Packer(sink, "files", "outputs")) as packer, Digests() as cache:
        for at, output, path in files:
            with open(path, "rb") as file:
                entries[at] = packer.add_file(str(at), file.fileno())
            # The stored content must be the one whose digest was recorded.
            if output.kind == "file" and cache.of([os.fsencode(path)]) != [output.detail]:
                raise changed(path, by_engine=True)
        return entries, packer.finish()


def any_absent(inputs: Inputs, launch: Launch) -> bool:
    """Whether a restore would have to write any output on this node."""
    return bool(outputs.absent(inputs, launch, moves(inputs, launch)))


def put_back(
    state: State, launch: Launch, umask: int, unpacker: Unpacker, unnamed_logs: dict[str, int]
) -> None:
    """`unnamed_logs` has the open files that the caller puts in place itself, by their paths."""
    for at, path, needed in outputs.absent(state.inputs, launch, moves(state.inputs, launch)):
        output = state.inputs.outputs[at]
        write = partial(unpacker.write, state.outputs.get(at, PackedFile("", "file")))
        unnamed = unnamed_logs.get(os.path.realpath(path)) if output.kind == "log" else None
        try:
            if unnamed is None:
                outputs.put_back(output, path, write, umask)
            else:
                os.fchmod(unnamed, output.mode & ~umask)
                write(unnamed)
                if output.owner:
                    os.fchown(unnamed, *output.owner)
        except OSError as error:
            # If a folder has moved, its outputs are also put at their old path, which may fail.
            if needed:
                raise RestoreFailed(
                    f"cannot make {path}, which initialisation made: {error.strerror}"
                ) from None
