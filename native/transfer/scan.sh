#!/bin/sh
# Regenerates ray_ckpt/gpu/scan.ptx. Only this needs a CUDA toolkit.
set -eu
cd "$(dirname "$0")"
out=../../ray_ckpt/gpu/scan.ptx
# A driver refuses PTX that is newer than itself, and the kernel uses nothing recent.
{
    echo "// Generated from native/transfer/scan.cu by scan.sh."
    nvcc -ptx -arch=compute_75 scan.cu -o /dev/stdout |
        sed -e '/^\/\//d' -e '/^\s*$/d' -e 's/^\.version .*/.version 6.5/'
} >"$out"
for arch in 75 80 86 89 90 100 120; do ptxas -arch="sm_$arch" "$out" -o /dev/null; done
