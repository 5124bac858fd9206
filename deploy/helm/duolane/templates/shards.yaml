{{- $v := .Values -}}
{{- if $v.shards.hosts -}}
{{- $name := include "duolane.ranksName" . -}}
{{- $ranks := merge (dict "app.kubernetes.io/component" "rank") (include "duolane.selector" . | fromYaml) -}}
{{- $server := include "duolane.selector" . | fromYaml -}}
{{- $kept := dig "data" "key" "" (lookup "v1" "Secret" .Release.Namespace (print (include "duolane.name" .) "-shards")) -}}
apiVersion: v1
kind: Secret
{{ include "duolane.metadata" (list . "-shards" dict dict) }}
data:
  key: {{ $kept | default (genPrivateKey "ecdsa" | b64enc) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "duolane.metadata" (list . "-shards" dict dict) }}
data:
  {{- (.Files.Glob "files/shards/*").AsConfig | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) $ranks (include "duolane.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- toYaml $ranks | nindent 4 }}
---
# MPI has no authentication, and picks its ports freely. So only the group may reach any of them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "duolane.metadata" (list . "-ranks" dict dict) }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $ranks | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {{ toJson $server }}}
        - podSelector: {matchLabels: {{ toJson $ranks }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "duolane.metadata" (list . "" dict dict) }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $server | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {{ toJson $ranks }}}
    - ports:
        - {port: 8000, protocol: TCP}
        {{- if $v.service.grpcPort }}
        - {port: 8001, protocol: TCP}
        {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) $ranks (include "duolane.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  replicas: {{ $v.shards.hosts }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- toYaml $ranks | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) $ranks (include "duolane.labels" . | fromYaml) $v.podLabels | toYaml | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        {{- toYaml $v.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $v $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: rank
          image: {{ include "duolane.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command: [tini, --, /etc/duolane/shards/sshd]
          ports:
            - {name: ssh, containerPort: 2222}
          resources:
            {{- $card := ternary (dict "limits" (dict $v.gpu.resourceName 1)) dict (gt (int $v.gpu.count) 0) }}
            {{- merge (deepCopy $v.resources) $card | toYaml | nindent 12 }}
          securityContext:
            {{- toYaml $v.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- include "duolane.shardMounts" . | nindent 12 }}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- include "duolane.shardVolumes" . | nindent 8 }}
{{- end }}
