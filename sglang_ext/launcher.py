"""sglang-fast-launch: SGLang's launcher, restoring a snapshot when there is one."""

from typing import NoReturn

from ray_ckpt.workloads.server import launcher
from sglang_ext.plan import SGLANG


def main() -> NoReturn:
    launcher.main(SGLANG)


if __name__ == "__main__":
    main()
