# What restore_aware_config(max_replicas=4, target_ongoing_requests=8) returns, written out.
applications:
  - name: autoscaled
    import_path: autoscaled:build
    deployments:
      - name: Model
        max_ongoing_requests: 8
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 8
          upscale_delay_s: 0
          downscale_delay_s: 0
          metrics_interval_s: 0.25
          look_back_period_s: 0.5
          policy:
            policy_function: ray_ckpt.serve.autoscaling:RestoreAwarePolicy
            policy_kwargs:
              wait_cost: 0.1
