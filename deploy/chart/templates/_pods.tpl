{{/* What the pods have in common. A cluster has one network, so names do not depend on the release. */}}

{{- define "labels" -}}
app.kubernetes.io/name: ovnkube-rs
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toString }}
{{- with .Values.image.digest }}{{ $tag = print (splitList "@" $tag | first) "@" . }}{{ end -}}
{{ .Values.image.repository }}:{{ $tag }}
{{- end }}

{{/* A pod template's metadata. Takes the root, the component, and the chart's own annotations. */}}
{{- define "pod.metadata" -}}
{{- $values := (first .).Values -}}
labels: {{- merge (include "labels" (index . 1) | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (last .) ($values.podAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "node.selector" -}}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") (.Values.node.nodeSelector | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "controller.selector" -}}
{{ merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector | toYaml }}
{{- end }}

{{- define "node.updateStrategy" -}}
updateStrategy:
{{- if eq (.Values.node.updateStrategy | default "") "OnDelete" }}
  type: OnDelete
{{- else }}
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: {{ .Values.node.maxUnavailable }}}
{{- end }}
{{- end }}

{{- define "container.image" -}}
image: {{ include "image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "container.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "container.nodeName" -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- end }}

{{- define "container.nodeAddress" -}}
- name: NODE_IP
  valueFrom: {fieldRef: {fieldPath: status.hostIP}}
{{- end }}

{{- define "metrics.listenOn" -}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if and $monitoring.podMonitor (eq ($monitoring.listenOn | default "") "loopback") }}
  {{- fail "a PodMonitor cannot reach loopback: set monitoring.listenOn=node" }}
{{- end }}
{{- $monitoring.listenOn | default (ternary "node" "loopback" (not (not $monitoring.podMonitor))) }}
{{- end }}

{{/* What goes before the port in a flag that serves metrics. It needs "container.nodeAddress". */}}
{{- define "metrics.host" -}}
{{ get (dict "loopback" "127.0.0.1" "node" "[$(NODE_IP)]" "all" "") (include "metrics.listenOn" .) }}
{{- end }}

{{/* The port and the probes of an ovnkube-rs. Takes the root and the port. */}}
{{- define "container.health" -}}
{{- $host := ternary ", host: 127.0.0.1" "" (eq (include "metrics.listenOn" (first .)) "loopback") -}}
ports:
  - {name: metrics, containerPort: {{ last . }}}
readinessProbe:
  httpGet: {path: /readyz, port: metrics{{ $host }}}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics{{ $host }}}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* The probe of a daemon that is ready when this command succeeds. */}}
{{- define "container.readyIf" -}}
readinessProbe:
  exec: {command: {{ toJson . }}}
  timeoutSeconds: 10
{{- end }}

{{/*
Restarts a daemon that has not answered this command for ten minutes. One that is only busy answers
between two computations, and no command may depend on another daemon.
*/}}
{{- define "container.aliveIf" -}}
livenessProbe:
  exec: {command: {{ toJson . }}}
  periodSeconds: 60
  timeoutSeconds: 55
  failureThreshold: 10
{{- end }}

{{- define "pod.host" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* For a pod that its node cannot do without. */}}
{{- define "pod.onEveryNode" -}}
{{ include "pod.host" . }}
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
{{- end }}

{{- define "volume.config" -}}
- name: config
  configMap:
    name: ovnkube-config
    items: [{key: ovn_k8s.conf, path: ovn_k8s.conf}]
{{- end }}

{{/* What the image's `with-databases` and `database-members` read. */}}
{{- define "volume.members" -}}
- name: members
  projected:
    sources:
      - configMap: {name: ovnkube-config, items: [{key: ovn_k8s.conf, path: ovn_k8s.conf}]}
      - configMap: {name: ovnkube-database-members}
{{- end }}

{{/* Takes the root, `control` or `node`, and the files' mode. */}}
{{- define "volume.tls" -}}
- name: tls
{{- if not (first .).Values.database.certManager }}
  secret: {secretName: ovnkube-{{ index . 1 }}-tls, defaultMode: {{ last . }}}
{{- else }}
  projected:
    defaultMode: {{ last . }}
    sources:
    {{- if eq (index . 1) "control" }}
      - secret: {name: ovnkube-control-tls}
      - secret: {name: ovnkube-node-tls, items: [{key: ca.crt, path: node-ca.crt}]}
    {{- else }}
      - secret: {name: ovnkube-node-tls, items: [{key: tls.key, path: tls.key}, {key: tls.crt, path: tls.crt}]}
      - secret: {name: ovnkube-control-trust, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
{{- end }}
{{- end }}

{{/* The settings and certificates of an ovnkube-rs on Linux. Takes what "volume.tls" does. */}}
{{- define "volumes.settings" -}}
{{- if include "database.hasMembers" (first .) -}}
- {name: config, emptyDir: {}}
{{ include "volume.members" (first .) }}
{{ include "volume.tls" . }}
{{- else -}}
{{ include "volume.config" . }}
{{- end }}
{{- end }}

{{- define "mounts.settings" -}}
{{- if include "database.hasMembers" . -}}
- {name: config, mountPath: /etc/openvswitch}
{{ include "mounts.members" . }}
{{- else -}}
- {name: config, mountPath: /etc/openvswitch, readOnly: true}
{{- end }}
{{- end }}

{{- define "mounts.members" -}}
- {name: members, mountPath: /etc/ovnkube, readOnly: true}
- {name: tls, mountPath: /etc/ovn-tls, readOnly: true}
{{- end }}
