# serve run examples/ray_llm_sglang.yaml
# The OpenAI-compatible API is then at http://localhost:8000/v1. See docs/ray-llm.md.
applications:
  - name: llm
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - server_cls: ray_ckpt.serve.llm.sglang:SGLangServer
          model_loading_config:
            model_id: chat
          engine_kwargs:
            model_path: HuggingFaceTB/SmolLM2-135M-Instruct
            context_length: 2048
          deployment_config:
            autoscaling_config:
              min_replicas: 0
              max_replicas: 2
              target_ongoing_requests: 32
              upscale_delay_s: 0
              metrics_interval_s: 0.25
              look_back_period_s: 0.5
      # Ray's ingress would scale to zero with the model, and it takes many seconds to start.
      ingress_deployment_config:
        autoscaling_config: {min_replicas: 1}
