"""vllm-fast-launch: `vllm serve`, restoring a snapshot when there is one."""

import sys
from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.command import Command, usage
from ray_ckpt.workloads.server.progress import Progress
from vllm_ext import plan
from vllm_ext.workload import VLLMServer


class VLLMBackend(Backend):
    name, program = "vLLM", "vllm-fast-launch"
    help = usage(name, program)
    example_flags = "['Qwen/Qwen3-8B', '--max-model-len=8192']"

    def require_installed(self) -> None:
        plan.VLLM.locate()

    def plain_command(self, flags: list[str]) -> list[str]:
        code = (
            "import sys; from vllm.entrypoints.cli.main import main; sys.argv[0] = 'vllm'; main()"
        )
        return [sys.executable, "-P", "-c", code, "serve", *flags]

    def prepare(self, command: Command, progress: Progress, roots: dict[str, str]) -> Server:
        return VLLMServer(
            plan.make(command.flags, command.warmup, command.multi_gpu, roots), progress
        )


def main() -> NoReturn:
    launcher.main(VLLMBackend())


if __name__ == "__main__":
    main()
