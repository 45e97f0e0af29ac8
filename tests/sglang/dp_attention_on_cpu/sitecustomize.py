"""Gives DP attention what SGLang has on a CPU only with Intel's kernels."""

from ray_ckpt.inputs.inside import after_import


def pad_with_one_token(module):
    module.TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1


def copy_without_triton(module):
    module.memcpy_func = module.memcpy_cpu


def call_collectives_directly(module):
    group = module.GroupCoordinator
    group.all_gather_into_tensor = group._all_gather_into_tensor
    group.reduce_scatter_tensor = group._reduce_scatter_tensor


after_import.call("sglang.srt.distributed.parallel_state", call_collectives_directly)
after_import.call("sglang.srt.layers.attention.torch_native_backend", pad_with_one_token)
after_import.call("sglang.srt.layers.dp_attention", copy_without_triton)
