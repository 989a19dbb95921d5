{{- /*
Open vSwitch checks only who signed a certificate, so there are two authorities. The northbound
database trusts that of the control plane alone, and so no node can open it. The chart does not keep their keys.
*/}}
{{- $central := eq (include "mode" .) "central" }}
{{- if and $central .Values.database.certManager }}
{{- /*
A Secret from cert-manager has its own authority's certificate alone, and a node may not read the
control plane's. So a third Secret brings it that authority, with a key that TLS refuses in both roles.
*/}}
{{- $authority := dict "isCA" true "duration" "87600h" "privateKey" (dict "rotationPolicy" "Never") }}
{{- $issuers := dict "self-signed" (dict "selfSigned" dict) }}
{{- $certificates := dict "control-trust" (dict "issuerRef" (dict "name" "ovnkube-control-ca") "usages" (list "digital signature" "code signing")) }}
{{- range $role := list "control" "node" }}
  {{- $ca := print $role "-ca" }}
  {{- $_ := set $issuers $ca (dict "ca" (dict "secretName" (print "ovnkube-" $ca))) }}
  {{- $_ := set $certificates $ca (merge (dict "issuerRef" (dict "name" "ovnkube-self-signed")) $authority) }}
  {{- $_ := set $certificates (print $role "-tls") (dict
        "issuerRef" (dict "name" (print "ovnkube-" $ca))
        "dnsNames" (list (print "ovnkube-" $role))
        "duration" "8760h"
        "usages" (list "digital signature" "key encipherment" "client auth" "server auth")) }}
{{- end }}
{{- range $kind, $objects := dict "Issuer" $issuers "Certificate" $certificates }}
{{- range $name, $spec := $objects }}
---
apiVersion: cert-manager.io/v1
kind: {{ $kind }}
metadata:
  name: ovnkube-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "labels" "config" | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
  {{- if eq $kind "Certificate" }}
  commonName: ovnkube-{{ $name }}
  secretName: ovnkube-{{ $name }}
  {{- end }}
{{- end }}
{{- end }}
{{- else if and $central .Values.database.createCertificates }}
{{- $control := (lookup "v1" "Secret" .Release.Namespace "ovnkube-control-tls").data }}
{{- $node := (lookup "v1" "Secret" .Release.Namespace "ovnkube-node-tls").data }}
{{- if not (and $control $node) }}
  {{- if not (include "seesCluster" .) }}
    {{- fail "the databases' certificates cannot be read from the cluster, and each rendering would replace them: set database.certManager=true, or database.createCertificates=false and provide the two Secrets" }}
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
