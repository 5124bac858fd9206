{{- include "duolane.check" . -}}
{{- $v := .Values -}}
{{- $resources := deepCopy $v.resources -}}
{{- range $card := list $v.gpu $v.fpga }}
{{- if $card.count }}
{{- $resources = merge $resources (dict "limits" (dict $card.resourceName $card.count)) }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "duolane.metadata" (list . "" dict dict) }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ $v.replicaCount }}
  {{- else }}
  {{- /* Until the autoscaler has set the count once, leaving it out would drop it to 1. */}}
  {{- $scaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" .Release.Namespace (include "duolane.name" .) }}
  {{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (include "duolane.name" .) }}
  {{- if and $live (not (dig "status" "lastScaleTime" "" $scaler)) }}
  replicas: {{ $live.spec.replicas }}
  {{- end }}
  {{- end }}
  progressDeadlineSeconds: 1800 # a new pod compiles every model before it is ready
  strategy:
    {{- if $v.strategy }}
    {{- toYaml $v.strategy | nindent 4 }}
    {{- else if include "duolane.hasClaim" . }}
    type: Recreate # one server at a time may own a data folder
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "duolane.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "duolane.labels" . | fromYaml) $v.podLabels | toYaml | nindent 8 }}
      {{- with $v.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # A Service named duolane would otherwise set DUOLANE_PORT=tcp://... in the pod.
      enableServiceLinks: false
      automountServiceAccountToken: false
      serviceAccountName: {{ $v.serviceAccount.name | default (ternary (include "duolane.name" .) "default" $v.serviceAccount.create) }}
      terminationGracePeriodSeconds: {{ add $v.shutdown.preStopSeconds $v.shutdown.closingSeconds $v.shutdown.drainSeconds 10 }}
      securityContext:
        {{- toYaml $v.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "initContainers" }}
      {{- with index $v $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: duolane
          image: {{ include "duolane.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            {{- include "duolane.args" . | nindent 12 }}
          {{- if or $v.s3.endpoint $v.s3.region $v.extraEnv $v.shards.hosts }}
          env:
            {{- if $v.shards.hosts }}
            - {name: HYDRA_LAUNCHER_EXEC, value: /etc/duolane/shards/ssh}
            - {name: HYDRA_IFACE, value: {{ quote $v.shards.interface }}}
            {{- end }}
            {{- with $v.s3.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            {{- end }}
            {{- with $v.s3.region }}
            - {name: AWS_REGION, value: {{ quote . }}}
            {{- end }}
            {{- with $v.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          {{- with $v.s3.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if $v.service.grpcPort }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          startupProbe:
            {{- include "duolane.probe" (list . "live" (dict "periodSeconds" 2 "failureThreshold" 150) $v.startupProbe) | nindent 12 }}
          readinessProbe:
            {{- include "duolane.probe" (list . "ready" (dict "periodSeconds" 5 "failureThreshold" 3) $v.readinessProbe) | nindent 12 }}
          livenessProbe:
            {{- include "duolane.probe" (list . "live" (dict "periodSeconds" 10 "failureThreshold" 6) $v.livenessProbe) | nindent 12 }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $v.shutdown.preStopSeconds }}]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- toYaml $v.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if not $v.auth.disabled }}
            - {name: keys, mountPath: /etc/duolane/keys, readOnly: true}
            {{- end }}
            {{- if $v.tls.existingSecret }}
            - {name: tls, mountPath: /etc/duolane/tls, readOnly: true}
            {{- end }}
            {{- if $v.modelRepository.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $v.shards.hosts }}
            {{- include "duolane.shardMounts" . | nindent 12 }}
            {{- end }}
            {{- with $v.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- if include "duolane.hasClaim" . }}
          persistentVolumeClaim:
            claimName: {{ $v.persistence.existingClaim | default (include "duolane.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if not $v.auth.disabled }}
        - name: keys
          secret:
            secretName: {{ include "duolane.keysSecret" . | quote }}
            items: [{key: keys, path: keys}]
            defaultMode: 288 # 0440
        {{- end }}
        {{- with $v.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
        {{- with $v.modelRepository.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if $v.shards.hosts }}
        {{- include "duolane.shardVolumes" . | nindent 8 }}
        {{- end }}
        {{- with $v.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
