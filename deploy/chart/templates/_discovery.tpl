{{/* What is read from the cluster where the values leave it open. `helm template` cannot do that. */}}

{{- define "bracketed" -}}
{{ ternary (printf "[%s]" .) . (contains ":" .) }}
{{- end }}

{{/* Not empty if lookups work. */}}
{{- define "seesCluster" -}}
{{ if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{- define "apiServer" -}}
{{- $url := .Values.apiServer }}
{{- if not $url }}
  {{- range (lookup "v1" "ConfigMap" "kube-public" "cluster-info" | dig "data" "kubeconfig" "" | fromYaml).clusters }}
    {{- $url = .cluster.server }}
  {{- end }}
{{- end }}
{{- if not $url }}
  {{- $slice := lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" }}
  {{- with $slice.endpoints }}
    {{- $url = printf "https://%s:%v" (include "bracketed" (first (first .).addresses)) (first $slice.ports).port }}
  {{- end }}
{{- end }}
{{- required "the API server's address cannot be read from the cluster: set apiServer=https://HOST:6443" $url }}
{{- end }}

{{/* A change between central and zones rebuilds OVN on every node, so it is never guessed. */}}
{{- define "mode" -}}
{{- $mode := .Values.mode }}
{{- if not $mode }}
  {{- with (lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-config").data }}
    {{- $mode = ternary "central" "zones" (hasKey . "database-nodes") }}
  {{- end }}
{{- end }}
{{- $database := .Values.database }}
{{- if and (not $mode) (or (include "database.isExternal" .) $database.nodes (gt (int $database.members) 1) $database.certManager (not $database.createCertificates)) }}
  {{- $mode = "central" }}
{{- end }}
{{- if and (not $mode) .Release.IsInstall (include "seesCluster" .) }}
  {{- $mode = "zones" }}
{{- end }}
{{- required "the mode cannot be read from the cluster: set mode=zones for a new install, or the mode that the cluster has" $mode }}
{{- end }}

{{- define "database.isExternal" -}}
{{- $external := .Values.database.external | default dict }}
{{- if or $external.northbound $external.southbound }}
  {{- if or (not $external.northbound) (not $external.southbound) (eq .Values.mode "zones") }}
    {{- fail "database.external needs both northbound and southbound, and mode=central" }}
  {{- end -}}
true
{{- end }}
{{- end }}

{{/* Not empty if the chart runs central databases. */}}
{{- define "database.hasMembers" -}}
{{ if and (eq (include "mode" .) "central") (not (include "database.isExternal" .)) }}true{{ end }}
{{- end }}

{{- define "controller.replicas" -}}
{{- $room := 0 }}
{{- if not .Values.controller.replicas }}
  {{- $selector := include "controller.selector" . | fromYaml }}
  {{- range $node := (lookup "v1" "Node" "" "").items }}
    {{- $fits := true }}
    {{- range $key, $value := $selector }}
      {{- $fits = and $fits (eq (dig "metadata" "labels" $key "\n" $node) $value) }}
    {{- end }}
    {{- range $node.spec.taints }}
      {{- $passing := regexMatch `^(node\.kubernetes\.io/(not-ready|network-unavailable)|node-role\.kubernetes\.io/control-plane|node\.cloudprovider\.kubernetes\.io/uninitialized|CriticalAddonsOnly)$` .key }}
      {{- $fits = and $fits (or $passing (eq .effect "PreferNoSchedule")) }}
    {{- end }}
    {{- if $fits }}{{ $room = add1 $room }}{{ end }}
  {{- end }}
{{- end }}
{{- .Values.controller.replicas | default (min 2 $room) | default 1 }}
{{- end }}

{{/* A change of gateway mode breaks the pods' connections to the outside, so it is never guessed. */}}
{{- define "gateway.mode" -}}
{{- $mode := dig "gateway" "mode" .Values.gateway.mode .Values.config }}
{{- if not $mode }}
  {{- $installed := lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-config" | dig "data" "ovn_k8s.conf" "" }}
  {{- range regexFindAll `(?m)^mode = "(shared|local)"` $installed -1 }}
    {{- $mode = regexFind "shared|local" . }}
  {{- end }}
{{- end }}
{{- if and (not $mode) .Release.IsInstall (include "seesCluster" .) }}
  {{- /* The userspace datapath needs its tunnel address on a bridge. */}}
  {{- $mode = ternary "shared" "local" (eq .Values.ovs.datapath "userspace") }}
{{- end }}
{{- required "the gateway mode cannot be read from the cluster: set gateway.mode=local for a new install, or the mode that the cluster has, which is shared unless you chose otherwise" $mode }}
{{- end }}

{{/*
The keys for the masquerade subnets that `config` leaves open. Hosts and routers must agree on these, so a cluster keeps
the ones that it has. A new one gets subnets with room for primary networks.
*/}}
{{- define "gateway.masqueradeSubnets" -}}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-config" | dig "data" "ovn_k8s.conf" "" }}
{{- $isNew := and .Release.IsInstall (not $installed) (include "seesCluster" .) }}
{{- $ofNodes := dict }}
{{- if $isNew }}
  {{- range (lookup "v1" "Node" "" "").items }}
    {{- $_ := merge $ofNodes (dig "metadata" "annotations" "k8s.ovn.org/node-masquerade-subnet" "{}" . | fromJson) }}
  {{- end }}
{{- end }}
{{- $keys := dict }}
{{- range $family, $wide := dict "v4" "169.254.0.0/17" "v6" "fd69::/112" }}
  {{- $key := print $family "-masquerade-subnet" }}
  {{- if not (dig "gateway" $key "" $.Values.config) }}
    {{- if $isNew }}
      {{- $_ := set $keys $key (get $ofNodes (print "ip" $family) | default $wide) }}
    {{- end }}
    {{- range regexFindAll (printf `(?m)^%s = "[^"]+"` $key) $installed -1 }}
      {{- $_ := set $keys $key (index (splitList `"` .) 1) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $keys }}
{{- end }}

{{/*
The first members of the databases, as a JSON list of {name, address}. Those that have a node stay. Unless
`database.nodes` pins them, `place-databases` goes on from there, and chooses them all if lookups do not work.
*/}}
{{- define "database.nodes" -}}
{{- $nodes := .Values.database.nodes }}
{{- if and $nodes (eq (mod (len $nodes) 2) 0) }}
  {{- fail (printf "database.nodes lists %d nodes, which survive no more failures than one fewer: list an odd number" (len $nodes)) }}
{{- end }}
{{- if and (not $nodes) (include "seesCluster" .) }}
  {{- $wanted := int .Values.database.members }}
  {{- $names := list }}
  {{- range lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-database-members" | dig "data" "current" "" | splitList " " }}
    {{- $names = append $names (splitList "=" . | first) | compact }}
  {{- end }}
  {{- if not $names }}
    {{- range lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-config" | dig "data" "database-nodes" "[]" | fromJsonArray }}
      {{- $names = append $names .name }}
    {{- end }}
  {{- end }}
  {{- $addresses := dict }}
  {{- $others := list }}
  {{- range $node := (lookup "v1" "Node" "" "").items }}
    {{- $labels := .metadata.labels | default dict }}
    {{- range reverse (dig "status" "addresses" list .) }}
      {{- if and (eq .type "InternalIP") (eq (get $labels "kubernetes.io/os") "linux") }}
        {{- $_ := set $addresses $node.metadata.name .address }}
      {{- end }}
    {{- end }}
    {{- if hasKey $labels (include "database.nodeLabel" $) }}
      {{- $names = append $names .metadata.name }}
    {{- else }}
      {{- $others = append $others .metadata.name }}
    {{- end }}
  {{- end }}
  {{- range concat $names $others | uniq }}
    {{- if and (hasKey $addresses .) (lt (len $nodes) $wanted) }}
      {{- $nodes = append $nodes (dict "name" . "address" (get $addresses .)) }}
    {{- end }}
  {{- end }}
  {{- if lt (len $nodes) $wanted }}
    {{- fail (printf "database.members is %d, but %d Linux nodes with an InternalIP were found: lower it, or list them in database.nodes" $wanted (len $nodes)) }}
  {{- end }}
{{- end }}
{{- toJson $nodes }}
{{- end }}

{{- define "database.nodeLabel" -}}
{{ .Values.database.nodeLabel | default "node-role.kubernetes.io/control-plane" }}
{{- end }}

{{/* A JSON list of the nodes that run a database pod because of their name, and not their label. */}}
{{- define "database.namedNodes" -}}
{{- $names := list }}
{{- range include "database.nodes" . | fromJsonArray }}
  {{- if or $.Values.database.nodes (not (lookup "v1" "Node" "" .name | dig "metadata" "labels" dict | keys | has (include "database.nodeLabel" $))) }}
    {{- $names = append $names .name }}
  {{- end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{- define "ovs.image" -}}
{{- $image := include "image" . }}
{{- if not (or .Values.ovs.image (include "seesCluster" .)) }}
  {{- fail (printf "the image that Open vSwitch runs cannot be read from the cluster, and each change of it drops packets: set ovs.image, to %s for a new install" $image) }}
{{- end }}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace "ovnkube-ovs" }}
{{- range dig "spec" "template" "spec" "containers" list $running }}
  {{- if eq .name "ovs" }}{{ $image = .image }}{{ end }}
{{- end }}
{{- /*
OVN 25.03 takes seven recirculations to open a connection to a node port, and the userspace datapath
of Open vSwitch 3.1 allows six. Keeping it and restarting it both do harm, so the user must choose.
*/}}
{{- $chosenFor := dig "metadata" "annotations" "k8s.ovn.org/chosen-for-ovn" "" $running }}
{{- if and $running (not $chosenFor) (not .Values.ovs.image) (eq .Values.ovs.datapath "userspace") }}
  {{- fail (printf "Open vSwitch runs %s, whose userspace datapath drops new connections to node ports under OVN 25.03. Restarting it breaks established connections: when you can afford that, add --set ovs.image=%s" $image (include "image" .)) }}
{{- end }}
{{- .Values.ovs.image | default $image }}
{{- end }}

{{/* Not empty unless adding the probe would be the only reason to restart Open vSwitch. */}}
{{- define "ovs.hasLivenessProbe" -}}
{{- $has := true }}
{{- range lookup "apps/v1" "DaemonSet" .Release.Namespace "ovnkube-ovs" | dig "spec" "template" "spec" "containers" list }}
  {{- if eq .name "ovs" }}{{ $has = or .livenessProbe (ne .image (include "ovs.image" $)) }}{{ end }}
{{- end }}
{{- if $has }}true{{ end }}
{{- end }}
