{{- if include "database.hasMembers" . }}
# A DaemonSet, since each member is tied to its node's address and disk, and must outlast a drain.
# The pods that are not members wait as spares.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovnkube-database
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "database" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "labels" "database" | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata: {{- include "pod.metadata" (list . "database" (dict)) | nindent 6 }}
    spec:
      {{- include "pod.onEveryNode" . | nindent 6 }}
      automountServiceAccountToken: false
      # OVN's daemons end by raising their signal again, which PID 1 would ignore.
      shareProcessNamespace: true
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- if not .Values.database.nodes }}
              - matchExpressions:
                  - {key: {{ include "database.nodeLabel" . | quote }}, operator: Exists}
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
              {{- end }}
              {{- range include "database.namedNodes" . | fromJsonArray }}
              - matchFields: [{key: metadata.name, operator: In, values: [{{ quote . }}]}]
              {{- end }}
      containers: {{- include "ovn.containers" . | trim | nindent 8 }}
        # It has no probe, so that it never holds up the databases' rollout.
        - name: metrics
          {{- include "container.image" . | nindent 10 }}
          command:
            - ovnkube-rs
            - export-metrics
            - --ovn-metrics-bind-address={{ include "metrics.host" . }}:9412
          env: {{- include "container.nodeAddress" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9412}
          {{- include "container.unprivileged" . | nindent 10 }}
          resources:
            requests: {cpu: 5m, memory: 16Mi}
          volumeMounts:
            - {name: ovn-run, mountPath: /run/ovn}
      volumes:
        {{- include "ovn.volumes" . | nindent 8 }}
        - name: ovn-run
          emptyDir: {}
        {{- include "volume.members" . | nindent 8 }}
        {{- include "volume.tls" (list . "control" 0400) | nindent 8 }}
{{- end }}
