# Captures the snapshot ahead of the first replica. Run it for each image, on the workers' kind of node.
apiVersion: batch/v1
kind: Job
metadata:
  name: chat-build
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: ray-ckpt
      containers:
        - name: build
          image: REGISTRY/chat:1
          command: [ray-ckpt, build, /home/ray/app/serve.yaml]
          envFrom:
            - configMapRef: {name: ray-ckpt}
            - secretRef: {name: ray-ckpt}
          resources:
            limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: true
            capabilities:
              add: [SYS_ADMIN, SYS_PTRACE, NET_ADMIN, SYS_TIME]
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
