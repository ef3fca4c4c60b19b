# Between them, these two set every field. The first runs in the lab; the second is only rendered.
apiVersion: rolecall.dev/v1alpha1
kind: RedisFailover
metadata:
  name: full
  labels: {team: shop, private: "yes", app.kubernetes.io/name: other}
spec:
  auth: {secretPath: own-password, secretKey: cache-password}
  labelWhitelist: ["^team$", "^app"]
  service:
    type: LoadBalancer
    externalTrafficPolicy: Local
    annotations: {purpose: outside}
    loadBalancerClass: example.com/balancer
    loadBalancerSourceRanges: [10.0.0.0/8]
    nodePort: 31379
  replicaService: {type: NodePort}
  durability: Async
  proxy: {share: true}
  redis:
    <<: &pods
      image: redis:6.2.6
      imagePullPolicy: Never
      imagePullSecrets: [{name: pull}]
      replicas: 2
      resources: {requests: {cpu: 10m, memory: 100Mi}, limits: {cpu: 1}}
      initResources: {requests: {cpu: 20m}, limits: {memory: 96Mi}}
      startupConfigMap: scripts
      tolerations: [{key: dedicated, operator: Exists}]
      topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}]
      nodeSelector: {kubernetes.io/os: linux}
      serviceAccountName: default
      dnsPolicy: ClusterFirst
      securityContext: {runAsUser: 2000, fsGroup: 2000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containerSecurityContext: &context {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      podLabels: {from: template}
      podAnnotations: {note: kept}
      serviceAnnotations: {purpose: inside}
      initContainers: [{name: first, image: "redis:8.8.0", command: ["true"], securityContext: *context}]
      extraContainers:
        - {name: beside, image: "redis:8.8.0", command: [sh, -c, "trap exit TERM; sleep 9999 & wait"], securityContext: *context}
      extraVolumes: [{name: extra, emptyDir: {}}]
      extraVolumeMounts: [{name: extra, mountPath: /extra}]
      exporter:
        enabled: true
        image: lab.local/exporter:1
        imagePullPolicy: Never
        containerSecurityContext: &stricter {<<: *context, runAsNonRoot: true}
        args: [--log-format=json]
        env: [{name: REDIS_ALIAS, value: mine}]
        resources: {requests: {cpu: 1m}}
    port: 7000
    command: [sh, -c, "exec redis-server /redis/redis.conf --hz 17"]
    customConfig: [maxmemory 95mb, save 60 1 30 9, replica-priority 50, databases 4]
    reservedPodMemoryPercent: 5
    customCommandRenames: [{from: FLUSHALL, to: ""}, {from: KEYS, to: LIST}]
    shutdownConfigMap: scripts
    terminationGracePeriod: 20
    resize: {timeout: 90s}
    preventMasterEviction: true
    disableMasterRollout: true
    storage:
      keepAfterDeletion: false
      persistentVolumeClaim:
        metadata: {name: disk, labels: {backup: daily}, annotations: {note: kept}}
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  sentinel:
    <<: *pods
    command: [redis-server, /redis/sentinel.conf, --sentinel, --loglevel, notice]
    customConfig: [down-after-milliseconds 3000]
    disableMyMaster: true
    configCopy: {containerSecurityContext: *stricter}
---
apiVersion: rolecall.dev/v1alpha1
kind: RedisFailover
metadata:
  name: rest
spec:
  engine: Valkey
  tls: {secretName: certificate, requireClientCertificates: true}
  auth:
    overlap: 1h
    disableDefaultUser: true
    users: [{name: app, secretName: app, secretKey: secret, rules: "~* +@all"}]
  redis:
    <<: &rest
      affinity: {}
      priorityClassName: high
      hostNetwork: true
      customLivenessProbe: {tcpSocket: {port: 1}}
      customReadinessProbe: {tcpSocket: {port: named}}
      customStartupProbe: {exec: {command: ["true"]}}
      disablePodDisruptionBudget: true
    storage:
      emptyDir: {medium: Memory}
  sentinel: *rest
