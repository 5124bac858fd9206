# kubectl apply -f deploy/kserve/runtime.yaml, in the namespace of your InferenceServices.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: duolane
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  # Never chosen unasked: an InferenceService names it with `runtime: duolane`.
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
    - {name: triton, version: "2", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: duolane:0.1.0 # in a registry of yours
      # KServe's gateway decides who may call, and the models cannot be changed or downloaded.
      args:
        - serve
        - --host=0.0.0.0
        - --port=8080
        - --grpc-port=9000
        - --no-auth
        - --read-only
        - --no-downloads
        - --model-repository=/mnt/models
        - --model-name={{.Name}}
        - --log-format=json
        - --shutdown-delay-s=5
      # No port is declared, so that an InferenceService may choose gRPC's instead.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5 # without it, Knative refuses the two below
        timeoutSeconds: 5
        failureThreshold: 3
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: duolane-data, mountPath: /data}
        - {name: duolane-tmp, mountPath: /tmp}
  volumes:
    - {name: duolane-data, emptyDir: {}}
    - {name: duolane-tmp, emptyDir: {}}
