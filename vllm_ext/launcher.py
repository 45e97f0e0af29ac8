"""vllm-fast-launch: `vllm serve`, restoring a snapshot when there is one."""

from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec
from vllm_ext import plan
from vllm_ext.workload import VLLMServer


class VLLMBackend(Backend):
    kind = "vllm"
    name = "vLLM"
    program = "vllm-fast-launch"
    main_module = "vllm.entrypoints.cli.main"

    def require_installed(self) -> None:
        plan.VLLM.locate()

    def prepare(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> Server:
        return VLLMServer(plan.make(spec.words, spec.warmup, spec.multi_gpu, roots), progress)


def main() -> NoReturn:
    launcher.main(VLLMBackend())


if __name__ == "__main__":
    main()
