"""The certificate of the public sockets."""

import ssl

from ray_ckpt.errors import ConfigError


def context(
    certfile: str,
    keyfile: str,
    keyfile_password: str | None = None,
    ca_certs: str | None = None,
    cert_reqs: str = "0",
    ciphers: str | None = None,
) -> ssl.SSLContext:
    loaded = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        loaded.load_cert_chain(certfile, keyfile, keyfile_password or "")
        if ca_certs:
            loaded.load_verify_locations(ca_certs)
    except OSError as error:
        raise ConfigError(f"Cannot load --ssl-certfile and --ssl-keyfile: {error}") from None
    try:
        loaded.verify_mode = ssl.VerifyMode(int(cert_reqs))
        if ciphers:
            loaded.set_ciphers(ciphers)
    except (ValueError, ssl.SSLError) as error:
        raise ConfigError(f"--ssl-cert-reqs or --ssl-ciphers is wrong: {error}") from None
    return loaded
