# Set the bucket here and the image in the other files, and give this service account the bucket.
# The secret seals the snapshots. Without it the bucket is not used, and replicas start cold.
#   kubectl create secret generic ray-ckpt --from-literal=RAY_CKPT_KEY="$(ray-ckpt keygen)"
#   kubectl apply -f settings.yaml -f build-job.yaml -f gc-cronjob.yaml
#   kubectl wait --for=condition=complete --timeout=30m job/chat-build
#   kubectl apply -f rayservice.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ray-ckpt
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-ckpt
data:
  RAY_CKPT_STORE: s3://BUCKET/snapshots
