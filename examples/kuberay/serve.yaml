# For the build Job. Keep it equal to serveConfigV2 in rayservice.yaml.
applications:
  - name: chat
    import_path: llm:app
    deployments:
      - name: Chat
        ray_actor_options: {num_gpus: 1}
        graceful_shutdown_timeout_s: 30
        autoscaling_config: {min_replicas: 1, max_replicas: 8}
