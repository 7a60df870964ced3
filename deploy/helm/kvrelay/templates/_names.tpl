{{/* Short enough to take a suffix, and fit to name a Service. */}}
{{- define "kvrelay.fullname" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "kvrelay" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = regexMatch "^[a-z]" $name | ternary (printf "%s-kvrelay" $name) (printf "kvrelay-%s" $name) -}}
{{- end -}}
{{- if gt (len $name) 50 -}}
{{- $name = printf "%s-%s" (trunc 43 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvrelay.labels" -}}
{{ include "kvrelay.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* Takes (list root suffix). Further labels may follow it. */}}
{{- define "kvrelay.metadata" -}}
{{- $root := first . -}}
name: {{ list (include "kvrelay.fullname" $root) (last .) | compact | join "-" | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "kvrelay.labels" $root | nindent 2 }}
{{- end }}

{{/* Takes (list root component...). */}}
{{- define "kvrelay.podSelector" -}}
matchLabels:
  {{- include "kvrelay.selector" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{- define "kvrelay.host" -}}
{{ include "kvrelay.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "kvrelay.scheme" -}}
{{ .Values.tls.enabled | ternary "https" "http" }}
{{- end }}

{{/* Not empty if the pods have a certificate. */}}
{{- define "kvrelay.usesTls" -}}
{{ if or .Values.tls.betweenPods .Values.tls.enabled }}true{{ end }}
{{- end }}

{{- define "kvrelay.tlsServerName" -}}
{{ .Values.tls.serverName | default (include "kvrelay.host" .) }}
{{- end }}

{{/* Of the generated Secret's name. The usual one may be that of the Ingress's own certificate. */}}
{{- define "kvrelay.tlsSuffix" -}}
{{- $isTaken := eq .Values.ingress.tlsSecret (printf "%s-tls" (include "kvrelay.fullname" .)) -}}
{{- and $isTaken (not .Values.tls.enabled) | ternary "pod-tls" "tls" -}}
{{- end }}

{{- define "kvrelay.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-%s" (include "kvrelay.fullname" .) (include "kvrelay.tlsSuffix" .)) }}
{{- end }}

{{- define "kvrelay.keysSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-keys" (include "kvrelay.fullname" .)) }}
{{- end }}

{{- define "kvrelay.serviceAccount" -}}
{{- $account := .Values.serviceAccount -}}
{{ $account.name | default ($account.create | ternary (include "kvrelay.fullname" .) "default") }}
{{- end }}

{{/* Takes (list root "cpu"|"cuda"). */}}
{{- define "kvrelay.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $tag := get $image.tags (last .) | default (printf "%s-%s" $root.Chart.AppVersion (last .)) -}}
image: {{ printf "%s:%s" $image.repository $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* PromQL matchers for this release's series. Takes (list root labels), and without labels gives
those that the ServiceMonitor adds. */}}
{{- define "kvrelay.matchers" -}}
{{- $root := first . -}}
{{- $matchers := list -}}
{{- range $label, $value := last . | default (dict "namespace" $root.Release.Namespace "job" (include "kvrelay.fullname" $root)) -}}
  {{- $matchers = append $matchers (printf "%s=%q" $label $value) -}}
{{- end -}}
{{- join "," $matchers -}}
{{- end }}
