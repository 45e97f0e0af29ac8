"""Where Serve's proxies listen. Ray has no public call that tells a replica."""

from ray_ckpt.serve.internals.ray_names import get


def hosts() -> list[str]:
    """Empty if Serve runs without proxies."""
    host = get("client")().http_config.host
    return [] if host is None else [host]
