{{/* The data of the chart's own Secrets, as JSON: "keys", "tls", and the names of the keys that
are "generated". It is made once, since the Secrets and the pods' checksums must agree. */}}
{{- define "kvrelay.secrets" -}}
{{- if not (hasKey .Values "renderedSecrets") -}}
  {{- $secrets := dict "keys" dict "generated" list "tls" dict -}}
  {{- if not .Values.auth.existingSecret -}}
    {{- $secrets = mergeOverwrite $secrets (include "kvrelay.keys" . | fromJson) -}}
  {{- end -}}
  {{- if and (include "kvrelay.usesTls" .) (not .Values.tls.existingSecret) -}}
    {{- $_ := set $secrets "tls" (include "kvrelay.certificate" . | fromJson) -}}
  {{- end -}}
  {{- $_ := set .Values "renderedSecrets" $secrets -}}
{{- end -}}
{{- toJson .Values.renderedSecrets -}}
{{- end }}

{{- define "kvrelay.keys" -}}
{{- $auth := .Values.auth -}}
{{- $keys := dict "admin-api-key" $auth.adminApiKey "cluster-token" $auth.clusterToken "metrics-key" $auth.metricsKey -}}
{{- if $auth.requireApiKey }}{{ $_ := set $keys "api-keys" (join " " $auth.apiKeys) }}{{ end -}}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.keysSecret" .) -}}
{{- /* Only a generated key is kept: one that is taken out of the values must stop working. */ -}}
{{- $kept := dig "metadata" "annotations" "kvrelay/generated" "" $before | splitList "," -}}
{{- $generated := list -}}
{{- range $key, $value := $keys -}}
  {{- if not $value -}}
    {{- $generated = append $generated $key -}}
    {{- $value = has $key $kept | ternary (dig "data" $key "" $before | b64dec) "" | default (randAlphaNum 40) -}}
  {{- end -}}
  {{- $_ := set $keys $key (b64enc $value) -}}
{{- end -}}
{{- dict "keys" $keys "generated" $generated | toJson -}}
{{- end }}

{{/* The "data" of the Secret, and the day that it "expires". The authority's key is thrown away. */}}
{{- define "kvrelay.certificate" -}}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.tlsSecret" .) -}}
{{- $generation := dig "metadata" "annotations" "kvrelay/generation" "1" $before -}}
{{- if and $before.data (eq (int $generation) (int .Values.tls.generation)) -}}
  {{- $expires := dig "metadata" "annotations" "kvrelay/expires" "" $before -}}
  {{- dict "data" (pick $before.data "tls.crt" "tls.key" "ca.crt") "expires" $expires | toJson -}}
{{- else -}}
  {{- $days := 3650 -}}
  {{- $name := include "kvrelay.fullname" . -}}
  {{- $host := include "kvrelay.host" . -}}
  {{- $names := list $host (printf "%s.cluster.local" $host) (trimSuffix ".svc" $host) $name "localhost" -}}
  {{- $authority := genCA (printf "%s-ca" $name) $days -}}
  {{- $issued := genSignedCert $name (list "127.0.0.1") $names $days $authority -}}
  {{- $data := dict "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) "ca.crt" (b64enc $authority.Cert) -}}
  {{- $expires := dateInZone "2006-01-02" (now | dateModify (printf "%dh" (mul $days 24))) "UTC" -}}
  {{- dict "data" $data "expires" $expires | toJson -}}
{{- end -}}
{{- end }}

{{/* Changes with the secrets that a pod reads, so a new API key reloads no model. The
certificate's key keeps whoever can read pods from testing guesses against it.
Takes (dict "root" "role"). */}}
{{- define "kvrelay.secretsChecksum" -}}
{{- $secrets := include "kvrelay.secrets" .root | fromJson -}}
{{- $keys := eq .role "router" | ternary $secrets.keys (pick $secrets.keys "cluster-token" "metrics-key") -}}
{{- list (include "kvrelay.host" .root) $keys $secrets.tls.data .root.Values.hubToken.value | toJson | sha256sum -}}
{{- end }}
