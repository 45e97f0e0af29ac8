#!/usr/bin/env bash
# Install the committed project as a stranger would, from a wheel and from a git URL, each into a
# clean environment outside the checkout. There, run `ray-ckpt setup`, and then capture and restore
# an engine with no other CRIU or pasta on PATH.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$project" source
"$project/.venv/bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }

cat >job.py <<'PYTHON'
import os

from ray_ckpt import Engine


class Model:
    def __init__(self):
        self.drawn = os.urandom(8)

    def get(self):
        return self.drawn


with Engine.start(Model) as first, Engine.start(Model, mode="require") as second:
    assert first.call("get") == second.call("get")
PYTHON

mkdir bin
for program in /usr/bin/*; do
  case ${program##*/} in criu | pasta* | passt*) ;; *) echo "$program" ;; esac
done | xargs -d '\n' ln -s -t bin
unset RAY_CKPT_CRIU
export XDG_DATA_HOME="$work/my data"

for origin in dist/*.whl "git+file://$work/source"; do
  rm -rf "an env" store cache "$XDG_DATA_HOME"
  "$project/.venv/bin/python" -m venv "an env"
  "an env/bin/python" -m pip install "$origin" >pip.log 2>&1 || { cat pip.log; exit 1; }
  export RAY_CKPT_STORE=$work/store RAY_CKPT_CACHE_DIR=$work/cache
  offline=("$project/scripts/loopback.py" env PATH="$work/bin")
  "an env/bin/ray-ckpt" setup
  "${offline[@]}" "an env/bin/ray-ckpt" doctor
  "${offline[@]}" "an env/bin/python" job.py
  "an env/bin/ray-ckpt" ls | grep --quiet Model
  echo "installed and restored: ${origin//$work\//}"
done
