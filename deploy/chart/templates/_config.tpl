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
      "multicast" "multicast" "multiNetwork" "multi-network" "multiNetworkPolicy" "multi-networkpolicy"
      "persistentIPs" "persistent-ips" "networkSegmentation" "network-segmentation"
      "preconfiguredUDNAddresses" "preconfigured-udn-addresses" }}
  {{- if get ($.Values.features | default dict) $value }}
    {{- $_ := set $features (print "enable-" $flag) true }}
  {{- end }}
{{- end }}
{{- if (.Values.features | default dict).attachWithoutMultus }}
  {{- $_ := set $features "attach-without-multus" true }}
{{- end }}
{{- $_ := set $sections "ovnkubernetesfeature" $features }}
{{- $_ := merge $sections.gateway (include "gateway.masqueradeSubnets" . | fromYaml) }}
{{- if eq (include "mode" .) "zones" }}
  {{- $_ := set $features "enable-interconnect" true }}
{{- else if include "database.isExternal" . }}
  {{- $_ := set $sections "ovnnorth" (dict "address" .Values.database.external.northbound) }}
  {{- $_ := set $sections "ovnsouth" (dict "address" .Values.database.external.southbound) }}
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

{{/* Not empty if a feature is on, by its value or by its key in `config`. Takes (list ROOT VALUE KEY). */}}
{{- define "config.isOn" -}}
{{- $values := (first .).Values }}
{{- $setting := dig "ovnkubernetesfeature" (last .) (get ($values.features | default dict) (index . 1)) $values.config }}
{{- if has (toString $setting | lower) (list "true" "t" "yes" "on" "1") }}true{{ end }}
{{- end }}

{{- define "hasSegmentation" -}}
{{ include "config.isOn" (list . "networkSegmentation" "enable-network-segmentation") }}
{{- end }}

{{- define "attachesWithoutMultus" -}}
{{ include "config.isOn" (list . "attachWithoutMultus" "attach-without-multus") }}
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
