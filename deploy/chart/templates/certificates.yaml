{{- /*
Open vSwitch checks only who signed a certificate, so there are two authorities. The northbound
database trusts that of the control plane alone, and so no node can open it. Their keys are not kept.
*/}}
{{- if and (eq .Values.mode "central") .Values.database.createCertificates }}
{{- $control := (lookup "v1" "Secret" .Release.Namespace "ovnkube-control-tls").data }}
{{- $node := (lookup "v1" "Secret" .Release.Namespace "ovnkube-node-tls").data }}
{{- if not (and $control $node) }}
  {{- if not (include "seesCluster" .) }}
    {{- fail "the databases' certificates cannot be read from the cluster, and each rendering would replace them: set database.createCertificates=false and provide the two Secrets, or use mode=zones" }}
  {{- end }}
  {{- $days := 3650 }}
  {{- $controlCA := genCA "ovnkube-rs control plane CA" $days }}
  {{- $nodeCA := genCA "ovnkube-rs node CA" $days }}
  {{- $controlPair := genSignedCert "ovnkube-control" nil (list "ovnkube-control") $days $controlCA }}
  {{- $nodePair := genSignedCert "ovnkube-node" nil (list "ovnkube-node") $days $nodeCA }}
  {{- $control = dict
        "tls.key" (b64enc $controlPair.Key)
        "tls.crt" (b64enc $controlPair.Cert)
        "ca.crt" (b64enc $controlCA.Cert)
        "sb-ca.crt" (b64enc (print $controlCA.Cert $nodeCA.Cert)) }}
  {{- $node = dict
        "tls.key" (b64enc $nodePair.Key)
        "tls.crt" (b64enc $nodePair.Cert)
        "ca.crt" (b64enc $controlCA.Cert) }}
{{- end }}
{{- range $name, $data := dict "control" $control "node" $node }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: ovnkube-{{ $name }}-tls
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "labels" "config" | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
