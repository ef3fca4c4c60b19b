{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rolecall.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A proxy holds no data, so one that is unready need not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rolecall.selector" . | nindent 6 }}
{{- end }}
