image:
  repository: rolecall
  # Default: the chart's appVersion.
  tag: ""
  # Default: as Kubernetes decides from the tag.
  pullPolicy: ""
# Replaces the registry of every image, those of Redis and the exporters included:
# docker.io/library/redis:8.8.4 becomes REGISTRY/library/redis:8.8.4.
imageRegistry: ""
# For every pod, as a list of {name: ...}.
imagePullSecrets: []

# A RedisFailover named after the release.
instance:
  enabled: true
  labels: {}
  annotations: {}
  # The resource's spec. docs/reference/fields.md has every field, and docs/how-to/prepare-for-production.md has examples.
  # By default, each Redis pod gets 512Mi of memory, a claim of four times its memory, and the append-only file.
  # A password is generated once into the Secret RELEASE-auth. To use a Secret of your own, write
  # `auth: {secretPath: NAME, secretKey: KEY}`. To have no password, write `auth: {}` or an empty `secretPath`.
  spec: {}

# Instead of running instances, put the proxies in front of Redis pods of this namespace that someone else
# runs. Give `redisFailover` or `selector`, and install with --skip-crds. See docs/how-to/attach.md.
attach:
  # The name of a RedisFailover of the spotahome operator or a fork. It takes the place of both selectors.
  redisFailover: ""
  # Label selectors, such as app=redis. Without `sentinelSelector`, the Sentinels are the selected pods that
  # declare Sentinel's port. If there are none, the master is the only server that claims to be one.
  selector: ""
  sentinelSelector: ""
  # Default: the container port named redis or sentinel, or else 6379 and 26379.
  redisPort: 0
  sentinelPort: 0
  masterName: mymaster
  # The logins that the proxies use to probe Redis and Sentinel. Clients send their own passwords.
  auth: {secretName: "", secretKey: password, username: ""}
  sentinelAuth: {secretName: "", secretKey: password, username: ""}
  # A Secret with tls.crt, tls.key and ca.crt, for TLS on both sides, and the name in the servers' certificates.
  # The proxies show Redis that certificate for every client. So if Redis requires client certificates,
  # leave `requireClientCertificates` on.
  tls: {secretName: "", serverName: "", requireClientCertificates: true}
  # Keep the label redisfailovers-role true on the Redis pods. This grants the right to patch pods.
  keepRoleLabel: false
  # Whether a write's reply waits for the replicas: Preferred, Required or Async. Default: Preferred.
  durability: ""
  # Let many clients share a few connections to Redis.
  share: false
  # RELEASE-master and RELEASE-replicas. `spec` takes any field of a Service but its selector and ports.
  service: {type: ClusterIP, port: 6379, nodePort: 0, annotations: {}, spec: {}}
  replicaService: {type: ClusterIP, port: 6379, nodePort: 0, annotations: {}, spec: {}}

# Which resources this release serves. Default: those of its own namespace.
scope:
  namespaces: []
  allNamespaces: false
  # A label selector, such as tier=gold.
  selector: ""

rollouts:
  # How many instances may restart pods at a time. The others wait with the reason Queued.
  max: 5

spread:
  # Move a Sentinel or a proxy off a node that has several, once another node is free, as after a drain.
  # A proxy that moves closes its clients between commands. This grants the cluster-wide right to list nodes.
  enabled: true

# OpenShift assigns the pods' user ids, and needs one more right for EndpointSlices. With auto, the chart detects OpenShift.
# Write true or false where Helm cannot see the cluster.
openShift: auto

resize:
  # When a master's node has no room for its resize, evict replicas of other instances from it, in any
  # namespace and of any release. This grants cluster-wide rights to read pods and to evict them.
  evictNeighbours: false

# Limits who can reach the proxies, and the Redis and Sentinel pods of the instance above.
networkPolicy:
  enabled: false
  # Who may connect as a client, and who may scrape the metrics. Each is a list of NetworkPolicy peers,
  # and defaults to every pod of this namespace.
  clients: []
  monitoring: []
  # Clients that ask Sentinel and bypass the proxies. Default: none.
  sentinelClients: []

# podMonitor and rules need the Prometheus operator's CRDs. `labels` are those by which your Prometheus or Grafana selects them.
monitoring:
  podMonitor: {enabled: false, labels: {}, interval: 15s}
  # A PrometheusRule with the alerts of docs/runbook.md. Without the PodMonitor, `job` is that of your own scrape.
  rules: {enabled: false, labels: {}, job: ""}
  # A ConfigMap for Grafana's sidecar, with the label grafana_dashboard.
  dashboard: {enabled: false, labels: {}}

# The rest is for the proxy pods. Redis and Sentinel pods have the same settings in instance.spec.
replicas: 3
proxy:
  # How long a client waits for a master. Default: each instance's down-after plus 10s, and at least 15s.
  holdTimeout: ""
  # How long a client has for its TLS handshake.
  handshakeTimeout: 5s
  # How long a client has to log in, if the instance needs a login. 0s means no limit.
  loginTimeout: 60s
  # The most clients of one proxy pod, over all instances. One instance can use at most 80% of the free
  # connections. Default: 10000, or what the open-file limit allows.
  maxClients: 0
  # The threads that relay clients. Default: the cores that the pod may use.
  threads: 0
  logFormat: text
  logLevel: info
resources:
  requests: {cpu: 100m, memory: 64Mi}
  limits: {memory: 512Mi}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
# Replaces the default, which prefers different nodes and zones.
affinity: {}
topologySpreadConstraints: []
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
podDisruptionBudget:
  enabled: true

rbac:
  # With false, an administrator must apply the roles that `helm template` prints with true.
  create: true
serviceAccount:
  create: true
  # Default: RELEASE-rolecall.
  name: ""
  annotations: {}
