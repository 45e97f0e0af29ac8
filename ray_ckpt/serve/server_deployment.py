"""Makes the Serve deployment of an inference server, such as SGLang or vLLM."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.server_proxy import ServerProxy, parse_flags


def deployment(replica: type[ServerProxy]) -> Any:
    # The server batches, so it needs far more requests at once than Serve's default of five.
    return serve.deployment(
        name=replica.backend.name, max_ongoing_requests=256, ray_actor_options={"num_gpus": 1}
    )(replica)


def flags_in(args: Mapping[str, Any], replica: type[ServerProxy]) -> Any:
    """Checks the `args` of an application in a Serve YAML."""
    if unknown := sorted(args.keys() - {"flags"}):
        raise ConfigError(
            f"{replica.__module__}:build takes only `flags`, not {', '.join(unknown)}."
        )
    parse_flags(replica.backend, args.get("flags"))
    return args["flags"]
