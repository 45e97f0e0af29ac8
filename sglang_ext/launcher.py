"""sglang-fast-launch: SGLang's launcher, restoring a snapshot when there is one."""

import gc
from typing import NoReturn


def main() -> NoReturn:
    gc.set_threshold(100_000)  # collections during the imports would slow every restore
    from ray_ckpt.workloads.server import launcher
    from sglang_ext.plan import SGLANG

    launcher.main(SGLANG)


if __name__ == "__main__":
    main()
