# NOT RUN on Kubernetes: the tests check only that its Serve config is valid.
#
# Set the image and the bucket, give the pods access to the bucket, and make the sealing key:
#   kubectl create secret generic ray-ckpt --from-literal=key="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: chat
spec:
  serveConfigV2: |
    applications:
      - name: chat
        import_path: llm:app
        deployments:
          - name: Chat
            ray_actor_options: {num_gpus: 1}
            # Time for the first replica to finish its upload, if it is stopped early.
            graceful_shutdown_timeout_s: 120
            autoscaling_config: {min_replicas: 1, max_replicas: 8}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/chat:1
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            initContainers:
              # The kubelet makes the folder for root, and a cache must be private to its user.
              - name: own-cache
                image: REGISTRY/chat:1
                command: [install, -d, -m, "700", -o, "1000", /cache/ray-ckpt]
                securityContext: {runAsUser: 0}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            containers:
              - name: ray-worker
                image: REGISTRY/chat:1
                env:
                  - {name: RAY_CKPT_STORE, value: "s3://BUCKET/snapshots"}
                  - {name: RAY_CKPT_CACHE_DIR, value: /cache/ray-ckpt}
                  - name: RAY_CKPT_KEY
                    valueFrom:
                      secretKeyRef: {name: ray-ckpt, key: key}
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
            volumes:
              # On the node, so that its pods share one download and it outlives them.
              - name: cache
                hostPath: {path: /var/cache/ray-ckpt, type: DirectoryOrCreate}
