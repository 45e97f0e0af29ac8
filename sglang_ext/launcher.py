"""sglang-fast-launch: SGLang's launcher, restoring a snapshot when there is one."""

import sys
from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.command import Command, usage
from ray_ckpt.workloads.server.progress import Progress
from sglang_ext import plan
from sglang_ext.workload import SGLangServer


class SGLangBackend(Backend):
    name, program = "SGLang", "sglang-fast-launch"
    help = usage(name, program)
    example_flags = "['--model-path=Qwen/Qwen3-8B', '--tp-size=1']"

    def require_installed(self) -> None:
        plan.SGLANG.locate()

    def plain_command(self, flags: list[str]) -> list[str]:
        code = "import sys; from sglang.cli.main import main; sys.argv[0] = 'sglang'; main()"
        return [sys.executable, "-P", "-c", code, "serve", *flags]

    def prepare(self, command: Command, progress: Progress, roots: dict[str, str]) -> Server:
        return SGLangServer(
            plan.make(command.flags, command.warmup, command.multi_gpu, roots), progress
        )


def main() -> NoReturn:
    launcher.main(SGLangBackend())


if __name__ == "__main__":
    main()
