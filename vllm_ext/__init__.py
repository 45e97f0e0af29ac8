"""Runs vLLM from a snapshot, through vllm-fast-launch (launcher.py) or Ray Serve (serve.py).

Start reading at plan.py, which divides the command line, and then workload.py. The code in inside/
runs in vLLM's own processes, and ray_ckpt.workloads.server has what all servers share.
"""
