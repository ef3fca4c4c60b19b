{{- if and .Values.scope.allNamespaces .Values.scope.namespaces }}
{{- fail "scope.allNamespaces and scope.namespaces are both set; keep one" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rolecall.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # Time for a new proxy to list itself in the Services before an old one leaves them.
  minReadySeconds: 2
  selector:
    matchLabels: {{- include "rolecall.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "rolecall.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "rolecall.serviceAccount" . | quote }}
      {{- include "rolecall.placement" . | nindent 6 }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.affinity }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range $domain, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
            - weight: {{ $weight }}
              podAffinityTerm:
                topologyKey: {{ $domain }}
                # Otherwise the outgoing pods of an upgrade crowd the new ones onto one node.
                matchLabelKeys: [pod-template-hash]
                labelSelector:
                  matchLabels: {{- include "rolecall.selector" $ | nindent 20 }}
            {{- end }}
      {{- end }}
      containers:
        - name: rolecall
          {{- include "rolecall.container" . | nindent 10 }}
          args:
            {{- if include "rolecall.attaches" . }}
            {{- include "rolecall.attachArguments" . | nindent 12 }}
            {{- else }}
            - run
            - {{ print "--image=" (include "rolecall.image" .) | quote }}
            {{- with .Values.image.pullPolicy }}
            - --image-pull-policy={{ . }}
            {{- end }}
            {{- with .Values.imageRegistry }}
            - {{ print "--image-registry=" . | quote }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - {{ print "--image-pull-secret=" .name | quote }}
            {{- end }}
            {{- if .Values.scope.allNamespaces }}
            - --all-namespaces
            {{- end }}
            {{- range .Values.scope.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- with .Values.scope.selector }}
            - {{ print "--selector=" . | quote }}
            {{- end }}
            {{- if (.Values.resize).evictNeighbours }}
            - --evict-neighbours
            {{- end }}
            {{- if include "rolecall.spreads" . }}
            - --spread
            {{- end }}
            {{- if include "rolecall.isOpenShift" . }}
            - --assigned-user-ids
            {{- end }}
            {{- with (.Values.rollouts).max }}{{ if ne (int .) 5 }}
            - --max-rollouts={{ int . }}
            {{- end }}{{ end }}
            {{- end }}
            - --release={{ include "rolecall.name" . }}
            - --state-dir=/state
            {{- with .Values.proxy.holdTimeout }}
            - --hold-timeout={{ . }}
            {{- end }}
            {{- with .Values.proxy.handshakeTimeout }}
            - --handshake-timeout={{ . }}
            {{- end }}
            {{- with .Values.proxy.loginTimeout }}
            - --login-timeout={{ . }}
            {{- end }}
            {{- with .Values.proxy.maxClients }}
            - --max-clients={{ int . }}
            {{- end }}
            {{- with .Values.proxy.threads }}
            - --threads={{ int . }}
            {{- end }}
            - --log-format={{ .Values.proxy.logFormat }}
            - --log-level={{ .Values.proxy.logLevel }}
          env:
            {{- range $name, $field := dict "POD_NAMESPACE" "metadata.namespace" "POD_NAME" "metadata.name" "POD_UID" "metadata.uid" "POD_IP" "status.podIP" "NODE_NAME" "spec.nodeName" }}
            - name: {{ $name }}
              valueFrom: {fieldRef: {fieldPath: {{ $field }}}}
            {{- end }}
          ports:
            - {name: admin, containerPort: 9180}
            - {name: peers, containerPort: 9181}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- if include "rolecall.attaches" . }}
            - {name: config, mountPath: /config}
            {{- end }}
            {{- $secrets := include "rolecall.attachSecrets" . | fromYaml }}
            {{- range keys $secrets | sortAlpha }}
            - {name: {{ . }}, mountPath: /{{ . }}}
            {{- end }}
      volumes:
        # In memory, since it holds the probes' passwords and the certificates' keys.
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- if include "rolecall.attaches" . }}
        - {name: config, configMap: {name: {{ include "rolecall.name" . }}-config}}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - {name: {{ $folder }}, secret: {secretName: {{ $secret | quote }}}}
        {{- end }}
