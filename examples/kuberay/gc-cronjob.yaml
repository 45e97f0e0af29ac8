# Removes old snapshots and unfinished uploads. It needs neither a GPU nor privileges.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ray-ckpt-gc
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: ray-ckpt
          containers:
            - name: gc
              image: REGISTRY/chat:1
              command: [ray-ckpt, gc, --keep, "5", --older-than, 90d]
              envFrom:
                - configMapRef: {name: ray-ckpt}
                - secretRef: {name: ray-ckpt}
              resources:
                limits: {cpu: 1, memory: 2Gi}
