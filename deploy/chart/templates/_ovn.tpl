{{/* The containers of the two databases and ovn-northd: a RAFT member, or a node's own zone. */}}
{{- define "ovn.containers" -}}
{{- $central := eq (include "mode" .) "central" }}
{{- range $short, $name := dict "nb" "OVN_Northbound" "sb" "OVN_Southbound" }}
- name: {{ $short }}
  {{- include "container.image" $ | nindent 2 }}
  command: [{{ ternary "run-database-member" "run-database" $central }}, {{ $short }}]
  env: {{- include "container.nodeName" . | nindent 4 }}
  {{- $unlessSpare := printf "test -e /run/ovn/ovn%s_db.spare || exec " $short }}
  {{- $isConnected := printf "ovsdb-client --timeout=8 --no-leader-only wait unix:/run/ovn/ovn%s_db.sock %s connected" $short $name }}
  {{- include "container.readyIf" (list "sh" "-c" (print $unlessSpare $isConnected)) | nindent 2 }}
  {{- include "container.aliveIf" (list "sh" "-c" (printf "%sovn-appctl --target=/run/ovn/ovn%s_db.ctl version" $unlessSpare $short)) | nindent 2 }}
  {{- include "container.unprivileged" . | nindent 2 }}
  resources: {{- toYaml $.Values.database.resources | nindent 4 }}
  volumeMounts:
    - {name: ovn-run, mountPath: /run/ovn}
    - {name: ovn-data, mountPath: /var/lib/ovn}
    - {name: tmp, mountPath: /tmp}
    {{- if $central }}
    {{- include "mounts.members" . | nindent 4 }}
    {{- end }}
{{- end }}
{{ include "northd.container" . }}
{{- end }}

{{- define "northd.container" -}}
- name: northd
  {{- include "container.image" . | nindent 2 }}
  {{- if include "database.hasMembers" . }}
  command: [with-databases, run-northd]
  {{- else }}
  command: [ovn-northd, --unixctl=/run/ovn/ovn-northd.ctl, "-vconsole:info", "-vsyslog:off"]
  {{- end }}
  {{- if include "database.isExternal" . }}
  env:
    - {name: OVN_NB_DB, value: {{ quote .Values.database.external.northbound }}}
    - {name: OVN_SB_DB, value: {{ quote .Values.database.external.southbound }}}
  {{- end }}
  {{- $answers := list "ovn-appctl" "--target=/run/ovn/ovn-northd.ctl" "status" }}
  {{- include "container.readyIf" $answers | nindent 2 }}
  {{- include "container.aliveIf" $answers | nindent 2 }}
  {{- include "container.unprivileged" . | nindent 2 }}
  resources: {{- toYaml .Values.northd.resources | nindent 4 }}
  volumeMounts:
    - {name: ovn-run, mountPath: /run/ovn}
    {{- if include "database.hasMembers" . }}
    {{- include "mounts.members" . | nindent 4 }}
    {{- end }}
{{- end }}

{{- define "ovn.volumes" -}}
- name: ovn-data
  hostPath: {path: {{ .Values.database.hostPath | default (print "/var/lib/ovnkube-rs/" (include "mode" .)) | quote }}, type: DirectoryOrCreate}
- name: tmp
  emptyDir: {}
{{- end }}
