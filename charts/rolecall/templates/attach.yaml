{{- define "rolecall.checkAttach" -}}
{{- $earlier := lookup "apps/v1" "Deployment" .Release.Namespace (include "rolecall.name" .) }}
{{- $ranInstances := and $earlier (has "run" (first $earlier.spec.template.spec.containers).args) }}
{{- if or $ranInstances .Values.instance.spec .Values.scope.namespaces .Values.scope.allNamespaces .Values.scope.selector }}
{{- fail "a release that attaches runs no instance, and would delete this one's; install a second release, without instance.spec and scope" }}
{{- end }}
{{- if and .Values.attach.redisFailover .Values.attach.selector }}
{{- fail "attach.redisFailover and attach.selector are both set; keep one" }}
{{- end }}
{{- if contains "." .Release.Name }}
{{- fail "the Services are named after the release; choose a name without dots" }}
{{- end }}
{{- end }}

{{- define "rolecall.attachArguments" -}}
{{- include "rolecall.checkAttach" . }}
{{- $attach := .Values.attach }}
{{- $selectors := dict "selector" $attach.selector "sentinel-selector" $attach.sentinelSelector }}
{{- with $attach.redisFailover }}
{{- $theirs := print "app.kubernetes.io/name=" . ",app.kubernetes.io/part-of=redis-failover,app.kubernetes.io/component=" }}
{{- $selectors = merge $selectors (dict "selector" (print $theirs "redis") "sentinel-selector" (print $theirs "sentinel")) }}
{{- end -}}
- attach
- --listen=:16000
- --read-listen=:16001
- --admin-listen=:9180
- --drain-delay=3s
- --service={{ .Release.Name }}-master
- --replica-service={{ .Release.Name }}-replicas
{{- $others := dict "master-name" $attach.masterName "username" $attach.auth.username "sentinel-username" $attach.sentinelAuth.username }}
{{- $ports := dict "redis-port" (int $attach.redisPort) "sentinel-port" (int $attach.sentinelPort) }}
{{- range $flag, $value := merge $selectors $others $ports }}
{{- with $value }}
- {{ print "--" $flag "=" . | quote }}
{{- end }}
{{- end }}
{{- if $attach.auth.secretName }}
- --password-file=/auth/{{ $attach.auth.secretKey }}
{{- end }}
{{- if $attach.sentinelAuth.secretName }}
- --sentinel-password-file=/sentinel-auth/{{ $attach.sentinelAuth.secretKey }}
{{- end }}
{{- if $attach.tls.secretName }}
- {{ print "--backend-tls-name=" (required "attach.tls needs serverName, since pods are reached by address" $attach.tls.serverName) | quote }}
- --backend-tls-ca-file=/tls/ca.crt
- --backend-tls-cert-file=/tls/tls.crt
- --backend-tls-key-file=/tls/tls.key
- --tls-cert-file=/tls/tls.crt
- --tls-key-file=/tls/tls.key
{{- if $attach.tls.requireClientCertificates }}
- --tls-client-ca-file=/tls/ca.crt
{{- end }}
{{- end }}
{{- if $attach.keepRoleLabel }}
- --keep-role-label
{{- end }}
- --config=/config/rolecall.toml
{{- if $attach.share }}
- --share
{{- end }}
{{- end }}

{{/* By the folder that each is mounted at. */}}
{{- define "rolecall.attachSecrets" -}}
{{- if include "rolecall.attaches" . }}
{{- range $folder, $part := dict "auth" .Values.attach.auth "sentinel-auth" .Values.attach.sentinelAuth "tls" .Values.attach.tls }}
{{- with $part.secretName }}
{{ $folder }}: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if include "rolecall.attaches" . }}
{{- include "rolecall.checkAttach" . }}
---
# The proxies read this again when it changes, so a new durability replaces no pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rolecall.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rolecall.labels" . | nindent 4 }}
data:
  rolecall.toml: |
    durability = {{ .Values.attach.durability | default "Preferred" | quote }}
{{- range $role, $service := dict "master" .Values.attach.service "replicas" .Values.attach.replicaService }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "rolecall.labels" $ | nindent 4 }}
    rolecall.dev/attached: {{ include "rolecall.name" $ }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- $port := dict "name" "redis" "port" (int $service.port) "targetPort" (eq $role "master" | ternary 16000 16001) }}
{{- with $service.nodePort }}{{ $_ := set $port "nodePort" (int .) }}{{ end }}
spec: {{- merge (dict "type" $service.type "ports" (list $port)) (omit $service.spec "selector") | toYaml | nindent 2 }}
{{- end }}
{{- else if or (.Values.attach).sentinelSelector ((.Values.attach).auth).secretName ((.Values.attach).sentinelAuth).secretName ((.Values.attach).tls).secretName (.Values.attach).keepRoleLabel }}
{{- fail "attach names no Redis pods; set attach.selector or attach.redisFailover" }}
{{- end }}
