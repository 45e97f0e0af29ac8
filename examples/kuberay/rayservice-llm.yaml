# `ray.serve.llm` with vLLM: see docs/ray-llm.md. Not run on Kubernetes. Begin with settings.yaml.
# Build the image from the Dockerfile here, with 'ray[llm]' in place of torch and transformers.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: llm
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: ray.serve.llm:build_openai_app
        args:
          llm_configs:
            - server_cls: ray_ckpt.serve.llm.vllm:LLMServer
              model_loading_config: {model_id: chat, model_source: Qwen/Qwen3-0.6B}
              engine_kwargs: {max_model_len: 8192}
              deployment_config:
                # Keep this far below the drain's 110 s.
                graceful_shutdown_timeout_s: 30
                autoscaling_config: {min_replicas: 0, max_replicas: 8, target_ongoing_requests: 32}
          ingress_deployment_config:
            autoscaling_config: {min_replicas: 1}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/llm:1
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: ray-ckpt
            terminationGracePeriodSeconds: 120
            initContainers:
              # The kubelet makes the folders for root, and a cache must be private to its user.
              - name: own-cache
                image: REGISTRY/llm:1
                command: [install, -d, -m, "700", -o, "1000", /cache/ray-ckpt, /ram/ray-ckpt]
                securityContext: {runAsUser: 0}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
                  - {name: ram, mountPath: /ram}
            containers:
              - name: ray-worker
                image: REGISTRY/llm:1
                envFrom:
                  - configMapRef: {name: ray-ckpt}
                  - secretRef: {name: ray-ckpt}
                env:
                  - {name: RAY_CKPT_CACHE_DIR, value: /cache/ray-ckpt}
                  - {name: RAY_CKPT_RAM_CACHE_DIR, value: /ram/ray-ckpt}
                  - {name: RAY_preload_python_modules, value: ray_ckpt.serve.spare_worker}
                # When the pod is evicted, Serve starts its replicas elsewhere before it stops them.
                lifecycle:
                  preStop:
                    exec:
                      command:
                        - sh
                        - -c
                        - >-
                          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                          --reason-message eviction --deadline-remaining-seconds 110 && sleep 110
                # The cache in RAM counts against this limit, and takes at most a third of it.
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
                # docs/containers.md says what each of these is for.
                securityContext:
                  allowPrivilegeEscalation: true
                  capabilities:
                    add: [SYS_ADMIN, SYS_PTRACE, NET_ADMIN, SYS_TIME]
                  seccompProfile: {type: Unconfined}
                  appArmorProfile: {type: Unconfined}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
                  - {name: ram, mountPath: /ram}
            # The caches are on the node, so that its pods share one download, which outlives them.
            volumes:
              - name: cache
                hostPath: {path: /var/cache/ray-ckpt, type: DirectoryOrCreate}
              - name: ram
                hostPath: {path: /dev/shm/ray-ckpt, type: DirectoryOrCreate}
