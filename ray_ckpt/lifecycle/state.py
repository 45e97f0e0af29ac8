"""The part of a manifest that only a restore reads."""

import msgspec

from ray_ckpt.criu.image import Image
from ray_ckpt.criu.packing import PackedFile
from ray_ckpt.errors import Damaged
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.snapshot.device import Device
from ray_ckpt.snapshot.manifest import Manifest


class State(msgspec.Struct, frozen=True):
    image: Image
    device: Device | None
    inputs: Inputs
    outputs: dict[int, PackedFile]  # the contents of inputs.outputs, by index
    canary: str
    canary_seconds: float

    def encode(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.msgpack.encode(self))

    @staticmethod
    def of(manifest: Manifest) -> "State":
        try:
            return msgspec.msgpack.decode(bytes(manifest.state), type=State)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Damaged(f"its manifest cannot be read ({error})") from None
