{{- $refused := .Files.Get "files/refused-keys.txt" | lower | splitList "\n" }}
{{- $used := list }}
{{- range $section, $keys := .Values.config }}
  {{- range $key, $value := $keys }}
    {{- range $refused }}
      {{- $name := printf "%s.%s=" $section $key | lower }}
      {{- $text := toString $value | lower }}
      {{- if and $text (hasPrefix $name .) (ne . (print $name $text)) (not (and (hasSuffix "=false" .) (has $text (list "f" "no" "off" "0")))) }}
        {{- $used = append $used (print "config." $section "." $key) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with $used }}
  {{- fail (printf "%s: ovnkube-rs does not have these features; remove the values" (join ", " .)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ovnkube-config
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "config" | nindent 4 }}
data:
  ovn_k8s.conf: | {{- include "config" . | trim | nindent 4 }}
  {{- if eq (include "mode" .) "central" }}
  database-nodes: {{ include "database.nodes" . | quote }}
  {{- end }}
  {{- if include "database.hasMembers" . }}
---
# `place-databases` reads this, and keeps the key `current` here. It may not write the agents' settings above.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ovnkube-database-members
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "config" | nindent 4 }}
data:
  {{- $members := list }}
  {{- range include "database.nodes" . | fromJsonArray }}
    {{- $members = append $members (printf "%s=%s" .name (include "bracketed" .address)) }}
  {{- end }}
  first: {{ join " " $members | quote }}
  {{- if not .Values.database.nodes }}
  placement: {{ dict "members" (int .Values.database.members) "label" (include "database.nodeLabel" .) "nodes" (include "database.namedNodes" . | fromJsonArray) | toJson | quote }}
  {{- end }}
  {{- end }}
