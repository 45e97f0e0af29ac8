"""vllm-fast-launch: `vllm serve`, restoring a snapshot when there is one."""

from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from vllm_ext.plan import VLLM


def main() -> NoReturn:
    launcher.main(VLLM)


if __name__ == "__main__":
    main()
