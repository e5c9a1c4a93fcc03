# Required: the `full` or the `gpu` target of docker/Dockerfile, in your registry.
image: ""
imagePullSecrets: []

# Required: s3://bucket or s3://bucket/prefix. The bucket must exist.
blobUrl: ""

# A Secret that you make, so that no password passes through Helm. It holds TENSORKILN_ADMIN_KEY and
# TENSORKILN_DATABASE_URL, and may hold TENSORKILN_API_KEY, AWS_ACCESS_KEY_ID and
# AWS_SECRET_ACCESS_KEY. Workers are not given the first and the third.
secretName: tensorkiln

# More variables for every pod, such as AWS_REGION, AWS_ENDPOINT_URL or TENSORKILN_ROOT_PATH.
env: {}

# For a cloud's workload identity. No token for the Kubernetes API is mounted.
serviceAccountName: ""

# An engine is built for one kind of processor, number of cores and GPU, so these go for APIs and
# workers alike.
cores: 2
gpus: 0
nodeSelector: {}
tolerations: []

api:
  # The `slim` target, if no model runs on TensorFlow or PyTorch. Empty means `image`.
  image: ""
  memory: 4Gi
  # Room for the local copy of the bucket, for uploads on their way to it, and for compiles.
  disk: 30Gi
  # With the autoscaler, the fewest.
  replicas: 2
  autoscaler:
    enabled: true
    maxReplicas: 8
    cpuPercent: 70
  # A port for gRPC, or 0 for none.
  grpcPort: 0

worker:
  memory: 8Gi
  disk: 30Gi
  replicas: 1
  networkPolicy:
    enabled: true
    # All that workers may reach besides DNS. Narrow it with `to`.
    egress:
      - ports: [{port: 5432}, {port: 443}]
