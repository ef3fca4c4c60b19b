{{- if .Values.instance.enabled }}
{{- $spec := include "rolecall.instanceSpec" . | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "rolecall.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict "app.kubernetes.io/component" "test") (include "rolecall.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations: {{- merge (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "rolecall.placement" . | nindent 2 }}
  containers:
    - name: writable
      {{- include "rolecall.container" . | nindent 6 }}
      args: [pod, writable, "rfrm-{{ .Release.Name }}:{{ $spec.redis.port | default 6379 }}"]
      {{- with ($spec.auth).secretPath }}
      env:
        - name: ROLECALL_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: password}}
      {{- end }}
{{- end }}
