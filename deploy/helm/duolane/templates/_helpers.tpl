{{- define "duolane.name" -}}
{{- $joined := ternary .Release.Name (printf "%s-duolane" .Release.Name) (contains "duolane" .Release.Name) -}}
{{- .Values.fullnameOverride | default $joined | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "duolane.selector" -}}
app.kubernetes.io/name: duolane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "duolane.labels" -}}
{{ include "duolane.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* Takes a list: the root, a suffix for the name, more labels, and annotations. */}}
{{- define "duolane.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "duolane.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- merge (dict) (index . 2) (include "duolane.labels" $root | fromYaml) | toYaml | nindent 4 }}
  {{- with index . 3 }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "duolane.image" -}}
{{- $cuda := include "duolane.hasCuda" . -}}
{{- .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (ternary "-cuda" "" (not (not $cuda)))) -}}
{{- end }}

{{- define "duolane.keysSecret" -}}
{{- .Values.auth.existingSecret | default (print (include "duolane.name" .) "-keys") -}}
{{- end }}

{{/* Short enough for the labels that Kubernetes makes of a StatefulSet's name. */}}
{{- define "duolane.ranksName" -}}
{{- include "duolane.name" . | trunc 46 | trimSuffix "-" }}-ranks
{{- end }}

{{- define "duolane.shardMounts" -}}
- {name: shards, mountPath: /etc/duolane/shards, readOnly: true}
- {name: shards-key, mountPath: /etc/duolane/shards-key, readOnly: true}
{{- end }}

{{- define "duolane.shardVolumes" -}}
- name: shards
  configMap: {name: {{ include "duolane.name" . }}-shards, defaultMode: 365} # 0555
- name: shards-key
  secret: {secretName: {{ include "duolane.name" . }}-shards, defaultMode: 288}
{{- end }}

{{- define "duolane.scheme" -}}
{{- if .Values.tls.existingSecret }}https{{ else }}http{{ end -}}
{{- end }}

{{/* These four give "true" or nothing. */}}
{{- define "duolane.hasCuda" -}}
{{- if and .Values.gpu.count (hasPrefix "nvidia.com/" .Values.gpu.resourceName) }}true{{ end -}}
{{- end }}

{{- define "duolane.isStateless" -}}
{{- if or .Values.s3.url (and .Values.modelRepository.volume .Values.readOnly) }}true{{ end -}}
{{- end }}

{{- define "duolane.hasClaim" -}}
{{- if and .Values.persistence.enabled (not (include "duolane.isStateless" .)) }}true{{ end -}}
{{- end }}

{{- define "duolane.isSeveral" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicaCount) 1) }}true{{ end -}}
{{- end }}

{{- define "duolane.check" -}}
{{- if and (include "duolane.isSeveral" .) (not (include "duolane.isStateless" .)) }}
{{- fail "Several replicas need a shared store, or each would have models of its own. Set s3.url, or modelRepository.volume with readOnly." }}
{{- end }}
{{- if and .Values.shards.hosts (include "duolane.isSeveral" .) }}
{{- fail "shards.hosts belong to one server. For more groups, install more releases on one bucket." }}
{{- end }}
{{- if and .Values.auth.disabled .Values.auth.existingSecret }}
{{- fail "Set auth.disabled or auth.existingSecret, not both." }}
{{- end }}
{{- if and .Values.fpga.count (not .Values.fpga.resourceName) }}
{{- fail "fpga.count needs fpga.resourceName, as the card's device plugin lists it." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.hosts) }}
{{- fail "ingress.enabled needs ingress.hosts." }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas." }}
{{- end }}
{{- end }}

{{/* Flags rather than variables, because the server refuses a flag that is misspelt. */}}
{{- define "duolane.args" -}}
{{- $v := .Values }}
{{- $flags := dict "host" "0.0.0.0" "port" 8000 "grpc-port" (ternary 8001 0 (gt (int $v.service.grpcPort) 0)) "data-dir" "/data" }}
{{- $_ := set $flags "shutdown-delay-s" $v.shutdown.closingSeconds }}
{{- $_ = set $flags "shutdown-timeout-s" $v.shutdown.drainSeconds }}
{{- $_ = set $flags "read-only" $v.readOnly }}
{{- $_ = set $flags "store" $v.s3.url }}
{{- $_ = set $flags "overlay-binary" $v.fpga.overlayBinary }}
{{- if include "duolane.hasCuda" . }}
{{- $_ = set $flags "cuda" "required" }}
{{- end }}
{{- with $v.gpu.memoryBudgetMib }}
{{- $_ = set $flags "gpu-memory-budget-mib" . }}
{{- end }}
{{- if $v.auth.disabled }}
{{- $_ = set $flags "no-auth" true }}
{{- else }}
{{- $_ = set $flags "api-keys" "/etc/duolane/keys/keys" }}
{{- end }}
{{- if $v.tls.existingSecret }}
{{- $_ = set $flags "tls-cert" "/etc/duolane/tls/tls.crt" }}
{{- $_ = set $flags "tls-key" "/etc/duolane/tls/tls.key" }}
{{- end }}
{{- if $v.modelRepository.volume }}
{{- $_ = set $flags "model-repository" (clean (print "/models/" $v.modelRepository.path)) }}
{{- end }}
{{- $hosts := list }}
{{- range $number := until (int $v.shards.hosts) }}
{{- $name := include "duolane.ranksName" $ }}
{{- $hosts = append $hosts (printf "%s-%d.%s" $name $number $name) }}
{{- end }}
{{- $_ = set $flags "shard-hosts" (join "," $hosts) }}
{{- if $v.ingress.enabled }}
{{- $_ = set $flags "allowed-hosts" (join "," $v.ingress.hosts) }}
{{- end }}
{{- range $name, $value := $v.settings }}
{{- $_ = set $flags $name $value }}
{{- end -}}
- serve
{{- range $name, $value := $flags }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else if kindIs "string" $value }}
{{- if $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
- --{{ $name }}={{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list: the root, the health route, the chart's timings, and the user's changes. */}}
{{- define "duolane.probe" -}}
{{- $get := dict "path" (print "/v2/health/" (index . 1)) "port" "http" "scheme" (include "duolane.scheme" (index . 0) | upper) }}
{{- mergeOverwrite (dict "httpGet" $get "timeoutSeconds" 5) (index . 2) (index . 3) | toYaml }}
{{- end }}
