#!/usr/bin/env bash
# get-sglang.sh DIR: an environment in which unmodified SGLang serves on a CPU.
set -euo pipefail
site=$("$(dirname "$(realpath "$0")")/install-server.sh" sglang "${1:?usage: get-sglang.sh DIR}")

# SGLang's rotary embedding imports this name; its native path never calls it.
mkdir -p "$site/vllm"
: >"$site/vllm/__init__.py"
echo 'rotary_embedding = None' >"$site/vllm/_custom_ops.py"
