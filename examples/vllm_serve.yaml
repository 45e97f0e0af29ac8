# serve run examples/vllm_serve.yaml
# The OpenAI-compatible API is then at http://localhost:8000/v1.
applications:
  - name: llm
    import_path: vllm_ext.serve:build
    args:
      flags:
        - HuggingFaceTB/SmolLM2-135M-Instruct
        - --max-model-len=4096
    deployments:
      - name: vLLM
        ray_actor_options:
          num_gpus: 1
        max_ongoing_requests: 256
        autoscaling_config:
          min_replicas: 1
          max_replicas: 2
          target_ongoing_requests: 32
          upscale_delay_s: 0
          metrics_interval_s: 0.25
          look_back_period_s: 0.5
