#!/usr/bin/env bash
# install-server.sh NAME DIR: a Python 3.11 environment with requirements/NAME.txt and this project
# (editable). A server's own requirements are CUDA's, so the lock file lists what its CPU path
# imports instead, and Ray Serve. Prints the environment's site-packages.
set -euo pipefail
name=${1:?usage: install-server.sh NAME DIR} here=$(dirname "$(realpath "$0")")
dest=$(realpath -m "${2:?usage: install-server.sh NAME DIR}")
export PYTHON=${PYTHON:-python3.11}
"$here/install.sh" "$dest" --no-deps --requirement "$here/../requirements/$name.txt" >&2
"$here/install.sh" "$dest" --no-deps --no-build-isolation --editable "$here/.." >&2
site=$("$dest/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# torchvision's C extension does not load beside a CPU-only torch: skip its operator registration.
module=torchvision._meta_registrations
echo "import sys, types; sys.modules.setdefault('$module', types.ModuleType('$module'))" \
  >"$site/zz_torchvision_cpu.pth"
echo "$site"
