{{- if .Values.windows.enabled }}
{{- $root := "%CONTAINER_SANDBOX_MOUNT_POINT%" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovnkube-windows
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "windows" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "labels" "windows" | nindent 6 }}
  {{- include "node.updateStrategy" . | nindent 2 }}
  template:
    metadata: {{- include "pod.metadata" (list . "windows" (dict "checksum/config" (include "config" . | sha256sum))) | nindent 6 }}
    spec:
      {{- include "pod.onEveryNode" . | nindent 6 }}
      serviceAccountName: ovnkube-node
      os: {name: windows}
      nodeSelector: {kubernetes.io/os: windows}
      securityContext:
        windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
      containers:
        - name: agent
          image: {{ .Values.windows.image | default (print (include "image" . | splitList "@" | first) "-windows") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - '{{ $root }}\ovnkube-rs.exe'
            - --init-node=$(NODE_NAME)
            - --config-file={{ $root }}\config\ovn_k8s.conf
            - {{ print "--cni-bin-dir=" .Values.windows.cni.binDir | quote }}
            - {{ print "--cni-conf-dir=" .Values.windows.cni.confDir | quote }}
            - --metrics-bind-address={{ include "metrics.host" . }}:9410
          env:
            {{- include "container.nodeName" . | nindent 12 }}
            {{- include "container.nodeAddress" . | nindent 12 }}
          {{- include "container.health" (list . 9410) | nindent 10 }}
          resources: {{- toYaml .Values.node.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes: {{- include "volume.config" . | nindent 8 }}
---
# A Windows agent enforces policies itself, so it reads them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ovnkube-rs-windows
  labels: {{- include "labels" "windows" | nindent 4 }}
rules:
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  - {apiGroups: [k8s.ovn.org], resources: [egressfirewalls], verbs: [list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [watch]}
---
{{ include "binding" (dict "root" . "kind" "ClusterRole" "name" "ovnkube-rs-windows" "roles" (list "node")) }}
{{- end }}
