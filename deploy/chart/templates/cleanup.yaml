# It runs on no node until deploy/clean-up-nodes starts it, after `helm uninstall`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ovnkube-cleanup
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "cleanup" | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  selector:
    matchLabels: {{- include "labels" "cleanup" | nindent 6 }}
  template:
    {{- /* The ConfigMap is gone by then. */}}
    metadata: {{- include "pod.metadata" (list . "cleanup" (dict "config" (include "config" .))) | nindent 6 }}
    spec:
      {{- include "pod.onEveryNode" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- include "node.selector" . | nindent 6 }}
      # No node can meet both, whatever labels it gives itself.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: Exists}
                  - {key: kubernetes.io/os, operator: DoesNotExist}
      terminationGracePeriodSeconds: 1
      containers:
        - name: cleanup
          {{- include "container.image" . | nindent 10 }}
          command: [clean-up-node]
          env:
            {{- include "container.nodeName" . | nindent 12 }}
            - {name: OWNS_OVS, value: {{ quote .Values.ovs.enabled }}}
          {{- include "container.readyIf" (list "test" "-e" "/tmp/done") | nindent 10 }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: config, mountPath: /etc/openvswitch, readOnly: true}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-socket, mountPath: /run/ovn-kubernetes}
            - {name: ovs-run, mountPath: /run/openvswitch}
            - {name: var-lib, mountPath: /host/var/lib}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: config
          downwardAPI:
            items: [{path: ovn_k8s.conf, fieldRef: {fieldPath: "metadata.annotations['config']"}}]
        {{- range $name, $path := dict
              "cni-bin" .Values.cni.binDir
              "cni-conf" .Values.cni.confDir
              "cni-socket" "/run/ovn-kubernetes"
              "ovs-run" "/run/openvswitch"
              "var-lib" "/var/lib" }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
