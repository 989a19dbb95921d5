# A Prometheus rule file. With `monitoring.prometheusRule`, the chart makes it a PrometheusRule.
groups:
  - name: ovnkube-rs
    rules:
      - alert: OvnkubeNoLeader
        expr: absent(ovnkube_clustermanager_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so new nodes and pods get no network. Run `ovnkube-rs status`.
          runbook: docs/alerts.md#ovnkubenoleader
      - alert: OvnkubeDatabaseUnreachable
        expr: >-
          max without (reason) (
          ovnkube_controller_database_connected == 0
          or label_replace(ovnkube_controller_problems{reason="NorthboundUnreachable"} > 0, "database", "northbound", "", "")
          or label_replace(ovnkube_controller_problems{reason="SouthboundUnreachable"} > 0, "database", "southbound", "", ""))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the {{ $labels.database }} database."
          runbook: docs/alerts.md#ovnkubedatabaseunreachable
      - alert: OvnkubeNorthdBehind
        expr: ovnkube_controller_problems{reason="NorthdBehind"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ovn-northd does not apply what {{ $labels.instance }} writes, so new pods and policies are not in force."
          runbook: docs/alerts.md#ovnkubenorthdbehind
      - alert: OvnkubeNodeBehind
        expr: ovnkube_controller_node_lag_seconds >= 15
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} has not applied changes for {{ $value | humanizeDuration }}."
          runbook: docs/alerts.md#ovnkubenodebehind
      - alert: OvnkubeNodeDaemonDown
        expr: ovnkube_node_problems{reason=~"OvsdbServerDown|OvsVswitchdDown|OvnControllerDown"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} reports {{ $labels.reason }}."
          runbook: docs/alerts.md#ovnkubenodedaemondown
      - alert: OvnkubeOvnControllerDisconnected
        expr: ovnkube_node_problems{reason="OvnControllerDisconnected"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The ovn-controller beside {{ $labels.instance }} is not connected to the southbound database."
          runbook: docs/alerts.md#ovnkubeovncontrollerdisconnected
      - alert: OvnkubeTunnelDown
        expr: count by (peer) (ovnkube_node_tunnel_up == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of its peers cannot reach node {{ $labels.peer }} through the tunnel."
          runbook: docs/alerts.md#ovnkubetunneldown
      # A target counts as an agent if it lately was one, whatever its job is called. The alert's own
      # series keeps it firing after that.
      - alert: OvnkubeAgentDown
        expr: >-
          up == 0 and on (job, instance)
          (last_over_time(ovnkube_node_build_info[15m]) or ALERTS{alertname="OvnkubeAgentDown"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer, so no pod can start on its node."
          runbook: docs/alerts.md#ovnkubeagentdown
      - alert: OvnkubeControllerNotReady
        expr: ovnkube_controller_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The controller at {{ $labels.instance }} is not ready. Its /readyz says why."
          runbook: docs/alerts.md#ovnkubecontrollernotready
      - alert: OvnkubeAgentNotReady
        expr: ovnkube_node_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} is not ready. Run `ovnkube-rs check` there."
          runbook: docs/alerts.md#ovnkubeagentnotready
      - alert: OvnkubeObjectsStuck
        expr: sum by (reason) (ovnkube_controller_stuck_objects) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} objects are stuck with {{ $labels.reason }}. Run `ovnkube-rs status`."
          runbook: docs/alerts.md#ovnkubeobjectsstuck
      - alert: OvnkubePodsFailToStart
        expr: increase(ovnkube_node_cni_request_duration_seconds_count{command="ADD", err="true"}[10m]) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} keeps failing to connect pods. See their Events."
          runbook: docs/alerts.md#ovnkubepodsfailtostart
      - alert: OvnkubeRepeatedRepairs
        expr: increase(ovnkube_controller_repairs_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Something else keeps changing our rows in the {{ $labels.database }} database."
          runbook: docs/alerts.md#ovnkuberepeatedrepairs
      - alert: OvnkubePodAddressesLow
        expr: max by (node) (ovnkube_controller_allocated_pod_addresses / ovnkube_controller_num_pod_addresses) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} uses {{ $value | humanizePercentage }} of its pod addresses."
          runbook: docs/alerts.md#ovnkubepodaddresseslow
      - alert: OvnkubeNodeSubnetsLow
        expr: >-
          ovnkube_clustermanager_allocated_v4_host_subnets / ovnkube_clustermanager_num_v4_host_subnets > 0.8
          or ovnkube_clustermanager_allocated_v6_host_subnets / ovnkube_clustermanager_num_v6_host_subnets > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the node subnets are in use. Add to --cluster-subnets."
          runbook: docs/alerts.md#ovnkubenodesubnetslow
