{{/* ovn_k8s.conf, which all roles share. The user's own keys come last, and so win.
`with-databases` puts the central databases' members in place of 0.0.0.0. */}}
{{- define "config" -}}
{{- $sections := dict
      "default" (dict "cluster-subnets" (join "," .Values.clusterSubnets) "mtu" (.Values.mtu | default ""))
      "kubernetes" (dict
        "apiserver" (include "apiServer" .)
        "service-cidrs" (join "," .Values.serviceCIDRs)
        "ovn-config-namespace" .Release.Namespace)
      "gateway" (dict "mode" (include "gateway.mode" .) "interface" .Values.gateway.interface "nodeport" true) }}
{{- $features := dict }}
{{- range $value, $flag := dict
      "adminNetworkPolicy" "admin-network-policy" "egressFirewall" "egress-firewall"
      "dnsNameResolver" "dns-name-resolver" "egressQoS" "egress-qos" "networkQoS" "network-qos"
      "egressIP" "egress-ip" "egressService" "egress-service" "multiExternalGateway" "multi-external-gateway"
      "multicast" "multicast" }}
  {{- if get ($.Values.features | default dict) $value }}
    {{- $_ := set $features (print "enable-" $flag) true }}
  {{- end }}
{{- end }}
{{- $_ := set $sections "ovnkubernetesfeature" $features }}
{{- if eq (include "mode" .) "zones" }}
  {{- $_ := set $features "enable-interconnect" true }}
{{- else }}
  {{- range $section, $port := dict "ovnnorth" 6641 "ovnsouth" 6642 }}
    {{- $_ := set $sections $section (dict
          "address" (printf "ssl:0.0.0.0:%d" $port)
          "client-privkey" "/etc/ovn-tls/tls.key"
          "client-cert" "/etc/ovn-tls/tls.crt"
          "client-cacert" "/etc/ovn-tls/ca.crt") }}
  {{- end }}
{{- end }}
{{- include "config.sections" $sections }}
{{- include "config.sections" .Values.config }}
{{- end }}

{{- define "config.sections" -}}
{{- range $section, $keys := . }}
[{{ $section }}]
  {{- range $key, $value := $keys }}
    {{- if toString $value }}
{{ $key }} = {{ toRawJson $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
