#!/bin/sh
# Regenerates the PTX in ray_ckpt/gpu/kernels/. Only this needs a CUDA toolkit.
set -eu
cd "$(dirname "$0")"
for source in *.cu; do
    out=../../ray_ckpt/gpu/kernels/${source%.cu}.ptx
    # A driver refuses PTX that is newer than itself, and the kernels use nothing recent.
    {
        echo "// Generated from native/kernels/$source by compile.sh."
        nvcc -ptx -arch=compute_75 "$source" -o /dev/stdout |
            sed -e '/^\/\//d' -e '/^\s*$/d' -e '/used_bytes_mask/d' -e 's/^\.version .*/.version 6.5/'
    } >"$out"
    for arch in 75 80 86 89 90 100 120; do ptxas -arch="sm_$arch" "$out" -o /dev/null; done
done
