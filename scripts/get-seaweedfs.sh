#!/usr/bin/env bash
# get-seaweedfs.sh DIR: install SeaweedFS, the tests' S3 server, from conda-forge as DIR/bin/weed.
# Without micromamba it installs nothing and succeeds: the tests then use moto's server.
set -euo pipefail
dest=$(realpath -m "${1:?usage: get-seaweedfs.sh DIR}")

if [[ -x $dest/bin/weed ]]; then exit 0; fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not installed, so the S3 tests will use moto instead of SeaweedFS." >&2
  exit 0
fi
micromamba create --yes --quiet --prefix "$dest" --override-channels -c conda-forge seaweedfs
