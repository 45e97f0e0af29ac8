"""A @checkpointable class in the form that travels to a replica."""

from __future__ import annotations

import pickle
from typing import Any

import msgspec

from ray_ckpt.settings import Options


class Blueprint(msgspec.Struct, frozen=True, kw_only=True):
    """The user's class as a replica gets it: bytes, so that it need not import what they name."""

    name: str
    options: Options
    data: bytes
    buffers: list[bytearray]
    class_ids: dict[str, str]  # see rpc.codec.Codec
    identity: dict[str, str] | str  # or why there is none
    ingress: bool
    obstacle: str | None  # why it cannot run in an engine

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    def freeze(self) -> Blueprint:
        return self
