{{- if .Values.ovs.enabled }}
{{- $kernel := eq .Values.ovs.datapath "kernel" }}
# Any change to the pod's template interrupts traffic on every node, so it has no version in it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovnkube-ovs
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "ovs" | nindent 4 }}
  annotations:
    # Removing it would cut off each node whose uplink is still in a bridge.
    helm.sh/resource-policy: keep
    # An upgrade reads this to tell whether the image can be kept.
    k8s.ovn.org/chosen-for-ovn: "25.03"
spec:
  selector:
    matchLabels: {{- include "labels" "ovs" | nindent 6 }}
  # The new pod must be on the node before the old one stops: see run-ovs.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 10
  template:
    metadata: {{- include "pod.metadata" (list . "ovs" (dict)) | nindent 6 }}
    spec:
      {{- include "pod.onEveryNode" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- include "node.selector" . | nindent 6 }}
      # ovs-appctl finds a daemon by its process id.
      hostPID: true
      terminationGracePeriodSeconds: 60
      containers:
        - name: ovs
          image: {{ include "ovs.image" . | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          # It may have to start while the node has no network.
          imagePullPolicy: IfNotPresent
          command: [run-ovs]
          env:
            {{- include "container.nodeName" . | nindent 12 }}
            - {name: DATAPATH, value: {{ .Values.ovs.datapath }}}
          {{- include "container.readyIf" (list "ovs-appctl" "version") | nindent 10 }}
          {{- if include "ovs.hasLivenessProbe" . }}
          {{- include "container.aliveIf" (list "sh" "-c" "ovs-appctl version && ovs-appctl --target=ovsdb-server version") | nindent 10 }}
          {{- end }}
          securityContext: {privileged: true}
          resources: {{- toYaml .Values.ovs.resources | nindent 12 }}
          volumeMounts:
            - {name: ovs-run, mountPath: /run/openvswitch}
            - {name: ovs-data, mountPath: /var/lib/openvswitch}
            # These two are for --cleanup-node.
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-socket, mountPath: /run/ovn-kubernetes}
            {{- if $kernel }}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- end }}
      volumes:
        {{- range $name, $path := dict
              "ovs-run" "/run/openvswitch"
              "ovs-data" "/var/lib/openvswitch"
              "cni-conf" .Values.cni.confDir
              "cni-socket" "/run/ovn-kubernetes" }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $kernel }}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- end }}
{{- end }}
