# A Prometheus rule file. With `monitoring.prometheusRule`, the chart makes it a PrometheusRule.
groups:
  - name: ovnkube-rs
    rules:
      - alert: OvnkubeNoLeader
        expr: absent(ovnkube_clustermanager_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so new nodes and pods get no network. Run `ovnkube-rs status`.
      - alert: OvnkubeDatabaseUnreachable
        expr: ovnkube_controller_database_connected == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the {{ $labels.database }} database."
      - alert: OvnkubeControllerNotReady
        expr: ovnkube_controller_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The controller at {{ $labels.instance }} is not ready. Its /readyz says why."
      - alert: OvnkubeAgentNotReady
        expr: ovnkube_node_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} is not ready. Run `ovnkube-rs check` there."
      - alert: OvnkubeObjectsStuck
        expr: sum by (reason) (ovnkube_controller_stuck_objects) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} objects are stuck with {{ $labels.reason }}. Run `ovnkube-rs status`."
      - alert: OvnkubePodsFailToStart
        expr: increase(ovnkube_node_cni_request_duration_seconds_count{command="ADD", err="true"}[10m]) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} keeps failing to connect pods. See their Events."
      - alert: OvnkubeRepeatedRepairs
        expr: increase(ovnkube_controller_repairs_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Something else keeps changing our rows in the {{ $labels.database }} database."
      - alert: OvnkubePodAddressesLow
        expr: max by (node) (ovnkube_controller_allocated_pod_addresses / ovnkube_controller_num_pod_addresses) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} uses {{ $value | humanizePercentage }} of its pod addresses."
      - alert: OvnkubeNodeSubnetsLow
        expr: >-
          ovnkube_clustermanager_allocated_v4_host_subnets / ovnkube_clustermanager_num_v4_host_subnets > 0.8
          or ovnkube_clustermanager_allocated_v6_host_subnets / ovnkube_clustermanager_num_v6_host_subnets > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the node subnets are in use. Add to --cluster-subnets."
