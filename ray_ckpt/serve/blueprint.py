"""A @checkpointable class in the form in which it is sent to a Serve replica."""

from __future__ import annotations

import pickle
from typing import Any

import msgspec

from ray_ckpt.errors import PlainError
from ray_ckpt.settings import Options


class Blueprint(msgspec.Struct, frozen=True, kw_only=True):
    """The user's pickled class. The replica does not load it, and so need not import it."""

    name: str
    options: Options
    data: bytes  # the pickle
    buffers: list[bytearray]  # the pickle's out-of-band buffers
    class_ids: dict[str, str]  # see rpc.codec.Codec
    # The class's part of the lookup key, or the error that says why it cannot have one.
    identity: dict[str, str] | PlainError
    ingress: bool  # whether it has @serve.ingress
    obstacle: str | None  # why it cannot run in an engine, if it cannot

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    def freeze(self) -> Blueprint:
        """A stand-in has either a Blueprint or a `_LiveClass`, and calls this on both."""
        return self
