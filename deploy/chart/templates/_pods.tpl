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

{{/* The port and the probes of an ovnkube-rs that serves on this port. */}}
{{- define "container.health" -}}
ports:
  - {name: metrics, containerPort: {{ . }}}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* The probe of a daemon that is ready when this command succeeds. A busy one must not be killed. */}}
{{- define "container.readyIf" -}}
readinessProbe:
  exec: {command: {{ toJson . }}}
  timeoutSeconds: 10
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
