image:
  # No image is published: build deploy/Dockerfile, and push it to a registry of yours.
  repository: duolane
  # Default: the chart's appVersion, and "-cuda" after it with an NVIDIA GPU.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# More than one needs `s3`, or `modelRepository` with `readOnly`.
replicaCount: 1

# Flags of `duolane serve`, without the dashes in front, as in {max-body-mib: 64, demo: true}.
settings:
  log-format: json

auth:
  # By default the chart makes up an admin, an infer and a metrics key, and keeps them on upgrades.
  # Or name a Secret whose `keys` is an --api-keys file. For scraping, it also needs `metrics-key`.
  existingSecret: ""
  # Lets whoever reaches the pods upload and run models.
  disabled: false

tls:
  # A kubernetes.io/tls Secret, for both ports.
  existingSecret: ""

# Replicas share models through a bucket. Their own volumes then hold only caches.
s3:
  url: "" # s3://bucket/prefix
  endpoint: "" # for other stores than AWS's
  region: ""
  # Holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it out for a role on serviceAccount.
  existingSecret: ""

# Where a lone replica keeps its models. `helm uninstall` leaves the claim.
persistence:
  enabled: true
  size: 20Gi
  storageClass: ""
  existingClaim: ""

# A folder of models to load at start.
modelRepository:
  # Any volume source, as in {persistentVolumeClaim: {claimName: models}}. Its name is `models`.
  volume: {}
  path: "" # of the folder, within the volume
# Turns uploads and all other changes off.
readOnly: false

# Threads follow the CPU limit. With requests equal to limits, a pod's timings hold.
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {cpu: 2, memory: 4Gi}
# An NVIDIA GPU needs driver 580 or later, and compute capability 7.5 or later: a T4, but no V100.
# A pod that cannot use its GPU stays unready, and its log says why. See docs/gpu.md.
gpu:
  count: 0
  resourceName: nvidia.com/gpu
  memoryBudgetMib: 0 # for the models on each GPU. 0 is 80% of its memory; set it on a shared card
fpga:
  count: 0
  resourceName: "" # as the card's device plugin lists it
  overlayBinary: "" # a path in the pod, for --overlay-binary
runtimeClassName: ""

# For models with `shards`. Each host is one more device: a pod like the server's, which runs ranks.
# It needs nodes of one kind, and a network plugin that enforces NetworkPolicy. See docs/shards.md.
shards:
  hosts: 0
  interface: eth0 # of the pods, for MPI

service:
  type: ClusterIP
  port: 8000
  grpcPort: 8001 # 0 turns gRPC off
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Most controllers cap a body at about 1 MB unless an annotation says otherwise. With
  # tls.existingSecret they need another, as in nginx.ingress.kubernetes.io/backend-protocol: HTTPS.
  annotations: {}
  hosts: []
  tlsSecret: ""

# Needs Prometheus to scrape the pods, and an adapter for the metric: see docs/deploy.md.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetPressure: 0.7
  # Also scale on CPU use, as a percentage of the request. 0 is off.
  targetCpuPercent: 0
  behavior:
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 600

# Made only for several replicas: for one, it could do nothing but block a node's drain.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator, whose selectors the labels must match.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # With tls.existingSecret. Pods are scraped by address, which a certificate seldom names.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

shutdown:
  # Serve as usual until every node and proxy has heard that the pod is going.
  preStopSeconds: 5
  # Then answer with "Connection: close", so that open connections move elsewhere.
  closingSeconds: 3
  # Then the time that admitted requests have to finish.
  drainSeconds: 20

# Merged over the chart's own, as in {timeoutSeconds: 10}.
startupProbe: {}
readinessProbe: {}
livenessProbe: {}
# Default: Recreate with a volume claim, else a new pod is warm before an old one goes.
strategy: {}

serviceAccount:
  create: true
  name: ""
  annotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
initContainers: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
