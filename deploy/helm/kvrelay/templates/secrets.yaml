{{- $secrets := include "kvrelay.secrets" . | fromJson }}
{{- with $secrets.keys }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (list $ "keys") | nindent 2 }}
  annotations:
    kvrelay/generated: {{ join "," $secrets.generated | quote }}
data: {{ toJson . }}
{{- end }}

{{- with .Values.hubToken.value }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (list $ "hub") | nindent 2 }}
data:
  {{ quote $.Values.hubToken.key }}: {{ b64enc . | quote }}
{{- end }}

{{- with $secrets.tls }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "kvrelay.metadata" (list $ (include "kvrelay.tlsSuffix" $)) | nindent 2 }}
  annotations:
    kvrelay/generation: "{{ int $.Values.tls.generation }}"
    {{- with .expires }}
    kvrelay/expires: {{ quote . }}
    {{- end }}
data: {{ toJson .data }}
{{- end }}
