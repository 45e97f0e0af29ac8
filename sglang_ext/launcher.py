"""sglang-fast-launch: SGLang's launcher, restoring a snapshot when there is one."""

from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import plan
from sglang_ext.workload import SGLangServer


class SGLangBackend(Backend):
    kind = "sglang"
    name = "SGLang"
    program = "sglang-fast-launch"
    main_module = "sglang.cli.main"

    def require_installed(self) -> None:
        plan.SGLANG.locate()

    def prepare(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> Server:
        return SGLangServer(plan.make(spec.words, spec.warmup, spec.multi_gpu, roots), progress)


def main() -> NoReturn:
    launcher.main(SGLangBackend())


if __name__ == "__main__":
    main()
