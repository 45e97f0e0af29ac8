"""`ray.serve.llm` with replicas that are restored from a snapshot. See docs/ray-llm.md.

serve run examples.ray_llm:app
"""

from ray.serve.llm import LLMConfig, build_openai_app

config = LLMConfig(
    server_cls="ray_ckpt.serve.llm.vllm:LLMServer",  # the only line that is ray-ckpt's
    model_loading_config={
        "model_id": "chat",
        "model_source": "HuggingFaceTB/SmolLM2-135M-Instruct",
    },
    engine_kwargs={"max_model_len": 2048},
    deployment_config={"autoscaling_config": {"min_replicas": 0, "max_replicas": 2}},
)

# Ray's ingress would scale to zero with the model, and it takes many seconds to start.
ingress = {"autoscaling_config": {"min_replicas": 1}}
app = build_openai_app({"llm_configs": [config], "ingress_deployment_config": ingress})
