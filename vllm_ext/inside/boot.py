"""The engine's main module: sets the hooks, then runs `vllm serve`."""

from vllm_ext.inside import frontend

if __name__ == "__main__":
    frontend.main()
