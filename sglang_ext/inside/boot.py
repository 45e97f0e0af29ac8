"""The engine's main module: checks the hooks, then runs SGLang's own launcher."""

import runpy
import sys
import warnings

from sglang_ext.inside import frontend


def main() -> None:
    sys.argv[1:] = frontend.wait_for_flags()
    warnings.filterwarnings("ignore", message=".*sglang.launch_server' is still supported")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
