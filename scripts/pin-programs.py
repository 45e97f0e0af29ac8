#!/usr/bin/env python3
"""pin-programs.py [SUITE]: pin today's CRIU and pasta of a Debian suite for `ray-ckpt setup`.

The suite must have CRIU 4.2 or later. On current kernels, CRIU 3.17 (Debian 12) does not start, and
4.1.1 (Debian 13) cannot dump TCP sockets.
"""

import sys
from datetime import UTC, datetime, timedelta

import msgspec

from ray_ckpt.cli import debian_packages


def main() -> None:
    suite = sys.argv[1] if sys.argv[1:] else debian_packages.pinned().suite
    mirrors = debian_packages.apt_mirrors()
    if not mirrors:
        sys.exit("apt's sources name no Debian mirror. Run this on Debian.")
    packages = [package for package, _ in debian_packages.download_current(mirrors[0], suite)]
    # The snapshot service imports the archive a few times a day. A package that arrived an hour
    # ago may be missing from today's last import, so tomorrow's is named too.
    now = datetime.now(UTC)
    times = [f"{time:%Y%m%dT%H%M%SZ}" for time in (now, now + timedelta(days=1))]
    pins = msgspec.json.encode(debian_packages.Pins(suite, times, packages))
    debian_packages.PINS.write_bytes(msgspec.json.format(pins, indent=1) + b"\n")


if __name__ == "__main__":
    main()
