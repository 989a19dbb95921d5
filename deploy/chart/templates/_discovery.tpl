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

{{/* A change of mode breaks the pods' connections to the outside, so it is never guessed. */}}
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

{{/* A JSON list of {name, address}. RAFT knows a member by its address, so earlier choices stay. */}}
{{- define "database.nodes" -}}
{{- $nodes := .Values.database.nodes }}
{{- if not $nodes }}
  {{- $wanted := int .Values.database.members }}
  {{- $nodes = lookup "v1" "ConfigMap" .Release.Namespace "ovnkube-config" | dig "data" "database-nodes" "[]" | fromJsonArray }}
  {{- if gt (len $nodes) $wanted }}
    {{- fail (printf "the databases have %d members and cannot shrink: set database.members=%d" (len $nodes) (len $nodes)) }}
  {{- end }}
  {{- $candidates := list }}
  {{- if lt (len $nodes) $wanted }}
    {{- $candidates = (lookup "v1" "Node" "" "").items }}
  {{- end }}
  {{- range $controlPlane := list true false }}
    {{- range $candidates }}
      {{- $labels := .metadata.labels | default dict }}
      {{- $node := dict "name" .metadata.name }}
      {{- range reverse (dig "status" "addresses" list .) }}
        {{- if eq .type "InternalIP" }}{{ $_ := set $node "address" .address }}{{ end }}
      {{- end }}
      {{- $free := true }}
      {{- range $nodes }}{{ if eq .name $node.name }}{{ $free = false }}{{ end }}{{ end }}
      {{- if and $free $node.address (lt (len $nodes) $wanted)
            (eq (get $labels "kubernetes.io/os") "linux")
            (eq (hasKey $labels "node-role.kubernetes.io/control-plane") $controlPlane) }}
        {{- $nodes = append $nodes $node }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if lt (len $nodes) $wanted }}
    {{- fail (printf "database.members is %d, but %d Linux nodes with an InternalIP were found: lower it, or list them in database.nodes" $wanted (len $nodes)) }}
  {{- end }}
{{- end }}
{{- if eq (mod (len $nodes) 2) 0 }}
  {{- fail (printf "database.nodes lists %d nodes, which survive no more failures than one fewer: list an odd number" (len $nodes)) }}
{{- end }}
{{- toJson $nodes }}
{{- end }}

{{/* Takes the root and a port. */}}
{{- define "database.address" -}}
{{- $servers := list }}
{{- range include "database.nodes" (first .) | fromJsonArray }}
  {{- $servers = append $servers (printf "ssl:%s:%d" (include "bracketed" .address) (last $)) }}
{{- end }}
{{- join "," $servers }}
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
