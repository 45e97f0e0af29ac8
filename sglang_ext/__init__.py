"""Runs SGLang from a snapshot, through sglang-fast-launch (launcher.py) or Ray Serve (serve.py).

Start reading at plan.py, which divides the command line, and then workload.py. The code in inside/
runs in SGLang's own processes, and ray_ckpt.workloads.server has what all servers share.
"""
