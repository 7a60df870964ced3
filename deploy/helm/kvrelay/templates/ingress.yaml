{{- /* Two of them, since controllers choose the protocol to a backend for a whole Ingress. */}}
{{- $ingress := .Values.ingress }}
{{- $facts := include "kvrelay.facts" . | fromJson }}
{{- $secure := .Values.tls.enabled | ternary "S" "" }}
{{- range $port := list "http" "grpc" }}
{{- $isGrpc := eq $port "grpc" }}
{{- if and $ingress.enabled (or (not $isGrpc) $ingress.grpc.enabled) }}
{{- $own := $isGrpc | ternary $ingress.grpc $ingress }}
{{- $hosts := $own.hosts | default $ingress.hosts }}
{{- /* ingress-nginx would otherwise refuse bodies over 1 MB, and cut off an answer that takes a minute. */}}
{{- $timeout := include "kvrelay.requestTimeout" $ }}
{{- $annotations := dict }}
{{- range $name, $value := dict "proxy-body-size" "0" "proxy-buffering" "off" "proxy-read-timeout" $timeout }}
  {{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $name) $value }}
{{- end }}
{{- /* What guards the HTTP routes, such as a list of addresses, guards the RPCs too. */}}
{{- $protocol := dict "nginx.ingress.kubernetes.io/backend-protocol" (print (upper $port) $secure) }}
{{- $annotations = mergeOverwrite $annotations $ingress.annotations $protocol $own.annotations }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvrelay.metadata" (list $ ($isGrpc | ternary "grpc" "")) | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote $ingress.tlsSecret }}
      hosts: {{ toJson $hosts }}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range $path := concat (get $facts.publicPaths $port) $own.extraPaths | uniq }}
          {{- /* ingress-nginx 1.12 refuses a dot in a path of the other two types. */}}
          {{- $type := contains "." $path | ternary "ImplementationSpecific" "Exact" }}
          - path: {{ quote $path }}
            pathType: {{ has $path $facts.publicPrefixes | ternary "Prefix" $type }}
            backend:
              service:
                name: {{ include "kvrelay.fullname" $ | quote }}
                port: {name: {{ $port }}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
