#!/usr/bin/env python3
"""pin-programs.py [SUITE]: pin today's CRIU and pasta of a Debian suite for `ray-ckpt setup`."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from ray_ckpt.cli.fetch_programs import LOADER, PINS, Package, open_data


def needed_files(root: Path) -> dict[str, str]:
    """The programs and what they load, by name, as members of the packages."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    programs = {"criu": root / "usr/sbin/criu", "pasta": root / "usr/bin/pasta"}
    found = {**programs, LOADER: libraries / LOADER}
    for program in programs.values():
        command = [libraries / LOADER, "--library-path", libraries, "--list", program]
        listed = re.findall(r"\t(lib\S+) => (\S+)", subprocess.check_output(command, text=True))
        found |= {name: Path(path) for name, path in listed}
    return {name: f"./{path.resolve().relative_to(root)}" for name, path in found.items()}


def main() -> None:
    suite = sys.argv[1] if sys.argv[1:] else "forky"
    with tempfile.TemporaryDirectory() as folder:
        mirror, root = Path(folder).resolve(), Path(folder, "root").resolve()
        script = Path(__file__).with_name("get-debs.sh")
        subprocess.run([script, mirror, suite, "criu", "passt"], check=True)
        debs = sorted(mirror.rglob("*.deb"))
        for deb in debs:
            subprocess.run(["dpkg", "-x", deb, root], check=True)
        needed, packages = needed_files(root), []
        for deb in debs:
            data = deb.read_bytes()
            members = open_data(data).getnames()
            if files := {name: member for name, member in needed.items() if member in members}:
                digest = hashlib.sha256(data).hexdigest()
                packages.append(Package(os.path.relpath(deb, mirror), len(data), digest, files))
    assert {name for package in packages for name in package.files} == needed.keys()
    PINS.write_bytes(msgspec.json.format(msgspec.json.encode(packages), indent=1) + b"\n")
    print("Now set PINNED_ON in ray_ckpt/cli/fetch_programs.py to today.")


if __name__ == "__main__":
    main()
