#!/usr/bin/env bash
# install.sh DIR ARGUMENT...: `pip install ARGUMENT...` into the environment DIR, made if missing.
# It runs uv, which unpacks each wheel once per machine and reuses it in every environment.
set -euo pipefail
dest=${1:?usage: install.sh DIR ARGUMENT...} uv=$(dirname "$(realpath "$0")")/../.tools/uv
shift
if [[ ! -x $uv/bin/uv ]]; then
  "${PYTHON:-python3}" -m venv "$uv"
  "$uv/bin/pip" install --quiet --quiet --disable-pip-version-check uv==0.13.8
fi
[[ -x $dest/bin/python ]] || "${PYTHON:-python3}" -m venv --without-pip "$dest"

# uv does not read pip's settings, which may name a mirror, or a folder with a CPU build of torch.
settings=$("$uv/bin/pip" config list)
pip_setting() { sed -n "/^[^=]*\.$1='\(.*\)'$/{s//\1/p;q}" <<<"$settings"; }
sources=()
for url in $(pip_setting index-url); do sources+=(--default-index "$url"); done
for url in $(pip_setting find-links | sed 's/\\n/ /g'); do sources+=(--find-links "$url"); done
if [[ -n $(pip_setting cert) ]]; then export SSL_CERT_FILE=${SSL_CERT_FILE:-$(pip_setting cert)}; fi

# Copies, because a new hard link changes a file's ctime and so spoils a capture in another clone.
"$uv/bin/uv" pip install --quiet --python "$dest/bin/python" --link-mode copy "${sources[@]}" "$@"

# Compiling everything takes minutes, so Python caches bytecode as it imports. The folders for it
# are made now, because a new one would change a package while an engine is recording its inputs.
find "$dest/lib" -name '*.py' -printf '%h/__pycache__\0' | sort -zu | xargs -0r mkdir -p

# The tests set this variable, to speed up imports in every process that they start.
for site in "$dest"/lib/python*/site-packages; do
  echo 'import gc, os; (n := os.environ.get("TESTS_GC_THRESHOLD")) and gc.set_threshold(int(n))' \
    >"$site/tests_gc.pth"
done
