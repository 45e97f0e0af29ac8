"""one_gpu.py FOLDER...: edit the SGLang or vLLM in each folder, so that its ranks share one GPU.

This lets a machine with one GPU test several ranks with real collectives. The ranks take turns on
the GPU, and an all-reduce takes about 6 ms, so it says nothing about the speed of their tokens.

A FOLDER is a site-packages that is used for nothing else. The edits are known to fit SGLang 0.5.17
and vLLM 0.26.0. Afterwards, give a benchmark --one-gpu and the libnccl.so.2 of NCCL 2.30 or later.

Never let the driver checkpoint such ranks, as a capture or a sleep without the context would. The
next all-reduce in a process that the driver has restored faults the whole GPU.
"""

import sys
from pathlib import Path

# For each file: the text that keeps two ranks from having one GPU, and what replaces it.
_EDITS = {
    "sglang/srt/server_args.py": ("assert self.gpu_id_step >= 1,", "assert self.gpu_id_step >= 0,"),
    "vllm/v1/worker/gpu_worker.py": (
        "self.local_rank += dp_local_rank * tp_pp_world_size",
        "self.local_rank = 0",
    ),
}
# Each server's flags that put all ranks on the first GPU, and leave the collectives to NCCL.
FLAGS = {
    "sglang": "--gpu-id-step 0 --disable-custom-all-reduce",
    "vllm": "--distributed-executor-backend mp --disable-custom-all-reduce",
}


def environment(nccl: str) -> dict[str, str]:
    """`nccl` is the path of the library that replaces the one that PyTorch comes with."""
    return {
        "LD_PRELOAD": nccl,
        "SGLANG_NCCL_SO_PATH": nccl,
        "VLLM_NCCL_SO_PATH": nccl,
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": "4",
        # One rank may measure the free memory while the other allocates.
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    }


def edit(folder: Path) -> None:
    present = [name for name in _EDITS if (folder / name).exists()]
    if not present:
        raise SystemExit(f"{folder} contains neither SGLang nor vLLM.")
    for name in present:
        path = folder / name
        old, new = _EDITS[name]
        text = path.read_text()
        if old in text:
            # Replace the file, since an installer may have hard-linked it into other environments.
            edited = path.with_suffix(".edited")
            edited.write_text(text.replace(old, new))
            edited.replace(path)
        elif new not in text:
            raise SystemExit(f"{path} is of another version: it has no `{old}`.")
        print(f"{path} lets ranks share a GPU.")


if __name__ == "__main__":
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    for word in sys.argv[1:]:
        edit(Path(word))
