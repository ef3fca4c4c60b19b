# Prometheus rules for proxies that are scraped as the job "rolecall". The chart puts its own job in.
# The label redisfailover is absent for a standalone or attached proxy. Conditions have a gap while the lease moves.
groups:
  - name: rolecall
    rules:
      - alert: RolecallNoMaster
        expr: >-
          max by (job, redisfailover) (rolecall_master_up{job="rolecall"}) == 0
          unless on (job, redisfailover) rolecall_condition{job="rolecall", reason=~"Bootstrapping|ReadyToCutOver"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No proxy has a master for {{ or $labels.redisfailover $labels.job }}, so no write is taken.
      # The proxies cannot read min-replicas-to-write in Kubernetes, so the condition counts too.
      - alert: RolecallWritesRefused
        expr: >-
          (max by (job, redisfailover) (rolecall_master_writable{job="rolecall"}) == 0
          and on (job, redisfailover) rolecall_master_up{job="rolecall"} == 1)
          or max by (job, redisfailover) (rolecall_condition{job="rolecall", condition="Available", reason=~"NotEnoughReplicas"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The master of {{ or $labels.redisfailover $labels.job }} answers, but refuses writes.
      - alert: RolecallWritesMayBeLost
        expr: >-
          time() - max by (job, redisfailover)
          (last_over_time(rolecall_writes_may_be_lost_timestamp_seconds{job="rolecall"}[2m]) > 0) < 3600
        labels: {severity: warning}
        annotations:
          summary: A change of master in the last hour may have lost writes of {{ or $labels.redisfailover $labels.job }}.
      # A proxy that restarts forgets it, so the rule looks back for the whole hour.
      - alert: RolecallDataLost
        expr: >-
          time() - max by (job, redisfailover)
          (max_over_time(rolecall_data_lost_timestamp_seconds{job="rolecall"}[1h]) > 0) < 3600
        labels: {severity: critical}
        annotations:
          summary: In the last hour, the master of {{ or $labels.redisfailover $labels.job }} started without most of its keys, and its replicas copy it.
      - alert: RolecallMemoryNearlyFull
        expr: >-
          max by (job, redisfailover) (
            rolecall_memory_used_bytes{job="rolecall"} / (rolecall_memory_max_bytes{job="rolecall"} > 0)
            and rolecall_memory_evicts{job="rolecall"} == 0
          ) > 0.85
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The master of {{ or $labels.redisfailover $labels.job }} uses over 85% of maxmemory, and will refuse writes at 100%.
      # Not for a lone master.
      - alert: RolecallNoFitReplica
        expr: >-
          max by (job, redisfailover) (rolecall_node_serves_reads{job="rolecall"}) == 0
          and on (job, redisfailover) rolecall_node_role{job="rolecall", role="master"} == 0
          and on (job, redisfailover) rolecall_master_up{job="rolecall"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of {{ or $labels.redisfailover $labels.job }} is in sync, so a failover would fail or lose writes.
      # Any one proxy counts, since each has its own set of replicas. A replica that keeps stalling counts too.
      - alert: RolecallMasterAlone
        expr: max by (job, redisfailover) (rate(rolecall_master_alone_seconds_total{job="rolecall"}[5m])) > 0.5
        labels: {severity: warning}
        annotations:
          summary: For most of the last 5 minutes, the master of {{ or $labels.redisfailover $labels.job }} had no replica in sync, so its writes waited for none.
      - alert: RolecallQuorumLost
        expr: >-
          max by (job, redisfailover) (avg by (job, redisfailover, instance) (rolecall_sentinel_up{job="rolecall"})) <= 0.5
          unless on (job, redisfailover) rolecall_condition{job="rolecall", reason=~"Bootstrapping|ReadyToCutOver|CutOverWaiting"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No majority of the Sentinels of {{ or $labels.redisfailover $labels.job }} answers, so nothing can fail over.
      - alert: RolecallRolloutStuck
        expr: count by (job, redisfailover) (last_over_time(rolecall_condition{job="rolecall", reason=~"RollingOut|Scaling|Halted"}[2m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A rollout of {{ $labels.redisfailover }} has not ended in 30 minutes.
      - alert: RolecallResizeStuck
        expr: >-
          count by (job, redisfailover)
          (last_over_time(rolecall_condition{job="rolecall", reason=~"Resizing|ResizeDeferred|ResizeRefused|CannotResize"}[2m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A resize of {{ $labels.redisfailover }} has not ended in 30 minutes.
      - alert: RolecallNeedsAPerson
        expr: >-
          count by (job, redisfailover) (
            last_over_time(rolecall_condition{job="rolecall", condition="Degraded"}[2m]) == 1
            or last_over_time(rolecall_condition{job="rolecall", condition="Applied", reason!="Paused"}[2m]) == 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.redisfailover }} is degraded, or its spec cannot be applied."
      - alert: RolecallCertificateExpiring
        expr: >-
          min by (job, redisfailover, certificate) (rolecall_certificate_expiry_timestamp_seconds{job="rolecall"})
          - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ or $labels.redisfailover $labels.job }} expires within 7 days.
      - alert: RolecallProxiesDown
        expr: absent(up{job="rolecall"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No proxy can be scraped, so clients may have no way in, and the other alerts are blind.
