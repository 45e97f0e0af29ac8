#!/usr/bin/env bash
# get-vllm.sh DIR: an environment in which unmodified vLLM serves on a CPU. The published wheel is
# the CUDA build, which has no CPU kernels, so the platform plugin in vllm_cpu_rig/ supplies them.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
site=$("$here/install-server.sh" vllm "${1:?usage: get-vllm.sh DIR}")

about=$site/vllm_cpu_rig-0.dist-info
mkdir -p "$site/vllm_cpu_rig/__pycache__" "$about"
cp "$here"/vllm_cpu_rig/*.py "$site/vllm_cpu_rig"
printf 'Metadata-Version: 2.1\nName: vllm-cpu-rig\nVersion: 0\n' >"$about/METADATA"
printf '[vllm.platform_plugins]\ncpu_rig = vllm_cpu_rig:detect\n' >"$about/entry_points.txt"
