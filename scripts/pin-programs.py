#!/usr/bin/env python3
"""pin-programs.py [SUITE]: pin the mirror's current CRIU and pasta for `ray-ckpt setup`.

The suite must have CRIU 4.2 or later. On current kernels, CRIU 3.17 (Debian 12) does not start, and
4.1.1 (Debian 13) cannot dump TCP sockets.
"""

import re
import sys
import urllib.request
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

import msgspec

from ray_ckpt.cli import debian_packages


def index_date(mirror: str, suite: str) -> datetime:
    """When Debian published what the mirror has. A mirror may be weeks behind today's date."""
    with urllib.request.urlopen(f"{mirror}/dists/{suite}/InRelease", timeout=60) as response:
        (date,) = re.findall(r"(?m)^Date: (.*)", response.read().decode())
    return parsedate_to_datetime(date)


def main() -> None:
    suite = sys.argv[1] if sys.argv[1:] else debian_packages.pinned().suite
    mirrors = debian_packages.apt_mirrors()
    if not mirrors:
        sys.exit("apt's sources name no Debian mirror. Run this on Debian.")
    packages = [package for package, _ in debian_packages.download_current(mirrors[0], suite)]
    # The snapshot service imports the archive a few times a day. Its last import before the index
    # was published may lack the newest packages, so the next day is named too.
    published = index_date(mirrors[0], suite)
    times = [f"{time:%Y%m%dT%H%M%SZ}" for time in (published, published + timedelta(days=1))]
    pins = msgspec.json.encode(debian_packages.Pins(suite, times, packages))
    debian_packages.PINS.write_bytes(msgspec.json.format(pins, indent=1) + b"\n")


if __name__ == "__main__":
    main()
