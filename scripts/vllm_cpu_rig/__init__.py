"""Test rig: a vLLM platform plugin that does in PyTorch what vLLM's CPU build does in C++."""


def detect():
    return "vllm_cpu_rig.platform.RigPlatform"
