"""vllm-fast-launch: `vllm serve`, restoring a snapshot when there is one."""

import sys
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

    def require_installed(self) -> None:
        plan.VLLM.locate()

    def plain_command(self, flags: list[str]) -> list[str]:
        code = (
            "import sys; from vllm.entrypoints.cli.main import main; sys.argv[0] = 'vllm'; main()"
        )
        return [sys.executable, "-P", "-c", code, "serve", *flags]

    def check_flags(self, flags: list[str]) -> int:
        return plan.VLLM.check_flags(flags)

    def prepare(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> Server:
        return VLLMServer(plan.make(spec, progress.step, roots), progress)


def main() -> NoReturn:
    launcher.main(VLLMBackend())


if __name__ == "__main__":
    main()
