# serve run examples/launch_serve.yaml
applications:
  - name: llama
    import_path: ray_ckpt.serve.launch:build
    args:
      command: [llama-server, -m, /models/model.gguf, --port, 8080]
      port: 8080
      ready: /health
    deployments:
      - name: Command
        num_replicas: 2
