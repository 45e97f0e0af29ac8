#!/usr/bin/env bash
# get-sglang.sh DIR: a Python 3.11 environment in which unmodified SGLang serves on a CPU, with
# Ray Serve and this project (editable) beside it. SGLang's own requirements are CUDA's, so the
# lock file lists what the CPU path imports instead.
set -euo pipefail
dest=$(realpath -m "${1:?usage: get-sglang.sh DIR}") here=$(dirname "$(realpath "$0")")
"${PYTHON:-python3.11}" -m venv "$dest"
install=("$dest/bin/pip" install --quiet --no-deps)
"${install[@]}" -r "$here/sglang-cpu.lock"
"${install[@]}" --no-build-isolation --editable "$here/.."
site=$("$dest/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# torchvision's C extension does not load beside a CPU-only torch: skip its operator registration.
name=torchvision._meta_registrations
echo "import sys, types; sys.modules.setdefault('$name', types.ModuleType('$name'))" \
  >"$site/zz_torchvision_cpu.pth"
# SGLang's rotary embedding imports this name; its native path never calls it.
mkdir -p "$site/vllm"
: >"$site/vllm/__init__.py"
echo 'rotary_embedding = None' >"$site/vllm/_custom_ops.py"
