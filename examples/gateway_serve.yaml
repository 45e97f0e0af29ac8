# Three models that take turns on two GPUs, behind one OpenAI endpoint. From the project's folder:
#
#   export RAY_CKPT_API_KEY=... RAY_CKPT_ADMIN_KEY=...
#   serve run examples/gateway_serve.yaml
#
# After a change to gateway_models.yaml:
#
#   curl -X POST -H "Authorization: Bearer $RAY_CKPT_ADMIN_KEY" localhost:8000/admin/reload
applications:
  - name: models
    import_path: ray_ckpt.serve.gateway:build
    args:
      file: examples/gateway_models.yaml
      spread_above: 16
    deployments:
      - name: Pool
        num_replicas: 2
