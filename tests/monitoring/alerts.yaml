# For promtool. Each case has an instance that must alert, beside those that must not.
rule_files: [../../charts/rolecall/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: no master
    interval: 1m
    input_series:
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/down", instance="a"}', values: 0+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/one-cut-off", instance="a"}', values: 0+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/one-cut-off", instance="b"}', values: 1+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/failover", instance="a"}', values: 1 1 0 1}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/copy", instance="a"}', values: 0+0x5}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/copy", condition="Available", reason="Bootstrapping"}', values: 0+0x5}
      - {series: 'rolecall_master_up{job="rolecall", instance="attached"}', values: 0+0x5}
    alert_rule_test:
      - eval_time: 2m
        alertname: RolecallNoMaster
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/down, severity: critical}
            exp_annotations: {summary: "No proxy has a master for shop/down, so no write is taken."}
          - exp_labels: {job: rolecall, severity: critical}
            exp_annotations: {summary: "No proxy has a master for rolecall, so no write is taken."}

  - name: writes refused
    interval: 1m
    input_series:
      - {series: 'rolecall_master_writable{job="rolecall", redisfailover="shop/full"}', values: 0+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/full"}', values: 1+0x5}
      - {series: 'rolecall_master_writable{job="rolecall", redisfailover="shop/down"}', values: 0+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/down"}', values: 0+0x5}
      - {series: 'rolecall_master_writable{job="rolecall", redisfailover="shop/well"}', values: 1+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/well"}', values: 1+0x5}
      - {series: 'rolecall_master_writable{job="rolecall", redisfailover="shop/alone"}', values: 1+0x5}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/alone"}', values: 1+0x5}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/alone", condition="Available", reason="NotEnoughReplicas"}', values: 0+0x5}
    alert_rule_test:
      - eval_time: 2m
        alertname: RolecallWritesRefused
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/full, severity: critical}
            exp_annotations: {summary: "The master of shop/full answers, but refuses writes."}
          - exp_labels: {job: rolecall, redisfailover: shop/alone, severity: critical}
            exp_annotations: {summary: "The master of shop/alone answers, but refuses writes."}

  - name: writes may be lost
    interval: 1m
    input_series:
      - {series: 'rolecall_writes_may_be_lost_timestamp_seconds{job="rolecall", redisfailover="shop/cut"}', values: 0 0 120+0x70}
      - {series: 'rolecall_writes_may_be_lost_timestamp_seconds{job="rolecall", redisfailover="shop/well"}', values: 0+0x70}
    alert_rule_test:
      - {eval_time: 1m, alertname: RolecallWritesMayBeLost}
      - eval_time: 2m
        alertname: RolecallWritesMayBeLost
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/cut, severity: warning}
            exp_annotations: {summary: "A change of master in the last hour may have lost writes of shop/cut."}
      - {eval_time: 63m, alertname: RolecallWritesMayBeLost}

  - name: data lost
    interval: 1m
    input_series:
      - {series: 'rolecall_data_lost_timestamp_seconds{job="rolecall", instance="restarts"}', values: 0 0 120 120 0+0x70}
      - {series: 'rolecall_data_lost_timestamp_seconds{job="rolecall", instance="saw-nothing"}', values: 0+0x70}
      - {series: 'rolecall_data_lost_timestamp_seconds{job="rolecall", redisfailover="shop/well"}', values: 0+0x70}
    alert_rule_test:
      - {eval_time: 1m, alertname: RolecallDataLost}
      - eval_time: 2m
        alertname: RolecallDataLost
        exp_alerts: &data-lost
          - exp_labels: {job: rolecall, severity: critical}
            exp_annotations: {summary: "In the last hour, the master of rolecall started without most of its keys, and its replicas copy it."}
      - {eval_time: 30m, alertname: RolecallDataLost, exp_alerts: *data-lost}
      - {eval_time: 63m, alertname: RolecallDataLost}

  - name: memory nearly full
    interval: 1m
    input_series:
      - {series: 'rolecall_memory_used_bytes{job="rolecall", redisfailover="shop/filling"}', values: 90+0x5}
      - {series: 'rolecall_memory_max_bytes{job="rolecall", redisfailover="shop/filling"}', values: 100+0x5}
      - {series: 'rolecall_memory_evicts{job="rolecall", redisfailover="shop/filling"}', values: 0+0x5}
      - {series: 'rolecall_memory_used_bytes{job="rolecall", redisfailover="shop/roomy"}', values: 80+0x5}
      - {series: 'rolecall_memory_max_bytes{job="rolecall", redisfailover="shop/roomy"}', values: 100+0x5}
      - {series: 'rolecall_memory_evicts{job="rolecall", redisfailover="shop/roomy"}', values: 0+0x5}
      - {series: 'rolecall_memory_used_bytes{job="rolecall", redisfailover="shop/cache"}', values: 100+0x5}
      - {series: 'rolecall_memory_max_bytes{job="rolecall", redisfailover="shop/cache"}', values: 100+0x5}
      - {series: 'rolecall_memory_evicts{job="rolecall", redisfailover="shop/cache"}', values: 1+0x5}
      - {series: 'rolecall_memory_used_bytes{job="rolecall", redisfailover="shop/unlimited"}', values: 90+0x5}
      - {series: 'rolecall_memory_max_bytes{job="rolecall", redisfailover="shop/unlimited"}', values: 0+0x5}
      - {series: 'rolecall_memory_evicts{job="rolecall", redisfailover="shop/unlimited"}', values: 0+0x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: RolecallMemoryNearlyFull
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/filling, severity: warning}
            exp_annotations: {summary: "The master of shop/filling uses over 85% of maxmemory, and will refuse writes at 100%."}

  - name: master alone
    interval: 1m
    input_series:
      - {series: 'rolecall_master_alone_seconds_total{job="rolecall", redisfailover="shop/stalls", instance="a"}', values: 0+45x9}
      - {series: 'rolecall_master_alone_seconds_total{job="rolecall", redisfailover="shop/stalls", instance="b"}', values: 0+0x9}
      - {series: 'rolecall_master_alone_seconds_total{job="rolecall", redisfailover="shop/restart", instance="a"}', values: 0 0 0 60 90+0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: RolecallMasterAlone}
      - eval_time: 6m
        alertname: RolecallMasterAlone
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/stalls, severity: warning}
            exp_annotations: {summary: "For most of the last 5 minutes, the master of shop/stalls had no replica in sync, so its writes waited for none."}

  - name: no fit replica
    interval: 1m
    input_series:
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/behind"}', values: 1+0x9}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/lone"}', values: 1+0x9}
      - {series: 'rolecall_master_up{job="rolecall", redisfailover="shop/fit"}', values: 1+0x9}
      - {series: 'rolecall_node_serves_reads{job="rolecall", redisfailover="shop/behind", node="2"}', values: 0+0x9}
      - {series: 'rolecall_node_role{job="rolecall", redisfailover="shop/behind", node="2", role="master"}', values: 0+0x9}
      - {series: 'rolecall_node_serves_reads{job="rolecall", redisfailover="shop/lone", node="1"}', values: 0+0x9}
      - {series: 'rolecall_node_role{job="rolecall", redisfailover="shop/lone", node="1", role="master"}', values: 1+0x9}
      - {series: 'rolecall_node_serves_reads{job="rolecall", redisfailover="shop/fit", node="1"}', values: 0+0x9}
      - {series: 'rolecall_node_serves_reads{job="rolecall", redisfailover="shop/fit", node="2"}', values: 1+0x9}
      - {series: 'rolecall_node_role{job="rolecall", redisfailover="shop/fit", node="2", role="master"}', values: 0+0x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: RolecallNoFitReplica}
      - eval_time: 6m
        alertname: RolecallNoFitReplica
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/behind, severity: warning}
            exp_annotations: {summary: "No replica of shop/behind is in sync, so a failover would fail or lose writes."}

  - name: lost quorum
    interval: 1m
    input_series:
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/half", instance="a", sentinel="1"}', values: 1+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/half", instance="a", sentinel="2"}', values: 0+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/most", instance="a", sentinel="1"}', values: 1+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/most", instance="a", sentinel="2"}', values: 1+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/most", instance="a", sentinel="3"}', values: 0+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/most", instance="cut-off", sentinel="1"}', values: 0+0x5}
      - {series: 'rolecall_sentinel_up{job="rolecall", redisfailover="shop/copy", instance="a", sentinel="1"}', values: 0+0x5}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/copy", condition="Available", reason="Bootstrapping"}', values: 0+0x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: RolecallQuorumLost
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/half, severity: critical}
            exp_annotations: {summary: "No majority of the Sentinels of shop/half answers, so nothing can fail over."}

  - name: work that does not end, through a change of reason and a minute without a leader
    interval: 1m
    input_series:
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/stuck", instance="a", reason="RollingOut"}', values: 0+0x9 stale}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/stuck", instance="b", reason="Halted"}', values: _x11 0+0x30}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/done", instance="a", reason="RollingOut"}', values: 0+0x20 stale}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/large", instance="a", reason="ResizeRefused"}', values: 0+0x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: RolecallRolloutStuck}
      - eval_time: 31m
        alertname: RolecallRolloutStuck
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/stuck, severity: warning}
            exp_annotations: {summary: A rollout of shop/stuck has not ended in 30 minutes.}
      - eval_time: 31m
        alertname: RolecallResizeStuck
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/large, severity: warning}
            exp_annotations: {summary: A resize of shop/large has not ended in 30 minutes.}

  - name: a person is needed
    interval: 1m
    input_series:
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/lost", condition="Degraded", reason="MemberLost"}', values: 1+0x20}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/typo", condition="Applied", reason="InvalidSpec"}', values: 0+0x20}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/paused", condition="Applied", reason="Paused"}', values: 0+0x20}
      - {series: 'rolecall_condition{job="rolecall", redisfailover="shop/paused", condition="Degraded", reason="Sound"}', values: 0+0x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: RolecallNeedsAPerson
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/lost, severity: warning}
            exp_annotations: {summary: "shop/lost is degraded, or its spec cannot be applied."}
          - exp_labels: {job: rolecall, redisfailover: shop/typo, severity: warning}
            exp_annotations: {summary: "shop/typo is degraded, or its spec cannot be applied."}

  - name: certificates, with the clock at 0
    interval: 1m
    input_series:
      - {series: 'rolecall_certificate_expiry_timestamp_seconds{job="rolecall", redisfailover="shop/cache", certificate="server"}', values: 500000+0x20}
      - {series: 'rolecall_certificate_expiry_timestamp_seconds{job="rolecall", redisfailover="shop/cache", certificate="ca"}', values: 700000+0x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: RolecallCertificateExpiring
        exp_alerts:
          - exp_labels: {job: rolecall, redisfailover: shop/cache, certificate: server, severity: warning}
            exp_annotations: {summary: The server certificate of shop/cache expires within 7 days.}

  - name: every proxy is down
    interval: 1m
    input_series:
      - {series: 'up{job="rolecall", instance="a"}', values: 0+0x10}
      - {series: 'up{job="rolecall", instance="b"}', values: 1+0x4 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: RolecallProxiesDown}
      - eval_time: 8m
        alertname: RolecallProxiesDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No proxy can be scraped, so clients may have no way in, and the other alerts are blind."}
