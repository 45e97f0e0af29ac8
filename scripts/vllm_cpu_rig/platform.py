import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import kernels


class RigPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would ask for triton-cpu

    @classmethod
    def import_kernels(cls):
        for name, kernel in kernels.ALL.items():
            setattr(torch.ops._C, name, kernel)

    @classmethod
    def check_and_update_config(cls, config):
        executor = config.parallel_config.distributed_executor_backend
        super().check_and_update_config(config)
        # Keep the processes that a GPU server has.
        config.parallel_config.distributed_executor_backend = executor
