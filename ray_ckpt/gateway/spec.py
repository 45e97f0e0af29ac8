"""How requests reach one model's server."""

from typing import Annotated

import msgspec

from ray_ckpt.fields import Setting, Text


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """When a reload changes only this, the model keeps running."""

    adapters: tuple[str, ...] = ()
    # The server's own name for the model, if the server has several.
    served_name: Annotated[Text | None, Setting("one name")] = None
    # More routes that clients may call, because they do not change the server.
    client_routes: Annotated[tuple[Text, ...], Setting("a route, or a list of routes")] = ()
