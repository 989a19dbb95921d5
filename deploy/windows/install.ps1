#Requires -Version 5.1
#Requires -RunAsAdministrator

<#
.SYNOPSIS
Installs or upgrades the ovnkube-rs agent, as a Windows service, and its CNI plugin.

.DESCRIPTION
It asks nothing, fails with a non-zero exit status, and can be run again. It does not wait for the
node to join, so it may come before or after `kubeadm join`. An upgrade restarts the agent, which
disturbs no running pod.

.PARAMETER Kubeconfig
The agent's credentials, with certificates embedded or named by absolute paths. The file is copied.
Its user needs the role in rbac.yaml.

.PARAMETER ClusterSubnets
The controller's --cluster-subnets.

.PARAMETER ServiceCidrs
The controller's --k8s-service-cidrs.

.PARAMETER NodeName
The name under which kubelet registers this host.

.PARAMETER Source
The folder that holds ovnkube-rs.exe and ovn-k8s-cni-overlay.exe.

.PARAMETER CniBinDir
containerd's bin_dir.

.PARAMETER CniConfDir
containerd's conf_dir.

.PARAMETER VxlanPort
The controller's --hybrid-overlay-vxlan-port.

.PARAMETER KubeProxy
Leaves Services to kube-proxy.

.PARAMETER AdminNetworkPolicy
The controller's --enable-admin-network-policy.

.PARAMETER EgressFirewall
The controller's --enable-egress-firewall.

.PARAMETER ExtraConfig
Further lines for ovn_k8s.conf, with their section headers.

.EXAMPLE
.\install.ps1 -Kubeconfig .\agent.kubeconfig -ClusterSubnets 10.244.0.0/16 -ServiceCidrs 10.96.0.0/12
#>
[CmdletBinding()]
param(
    [string] $Kubeconfig,
    [string[]] $ClusterSubnets,
    [string[]] $ServiceCidrs,
    [ValidatePattern('^[A-Za-z0-9][A-Za-z0-9.-]*$')]
    [string] $NodeName = [System.Net.Dns]::GetHostName(),
    [string] $Source,
    [string] $InstallDir = "$env:ProgramFiles\ovnkube-rs",
    [string] $CniBinDir = 'C:\opt\cni\bin',
    [string] $CniConfDir = 'C:\etc\cni\net.d',
    [ValidateRange(1, 65535)]
    [int] $VxlanPort = 4789,
    [switch] $KubeProxy,
    [switch] $AdminNetworkPolicy,
    [switch] $EgressFirewall,
    [string[]] $ExtraConfig = @()
)

Set-StrictMode -Version Latest
$ErrorActionPreference = 'Stop'

$ServiceName = 'ovnkube-rs'
$FirewallRule = 'ovnkube-rs-vxlan'

function Invoke-Program([string] $Program, [string[]] $Arguments) {
    $output = & $Program @Arguments
    if ($LASTEXITCODE -ne 0) {
        throw "$Program $Arguments ended with status ${LASTEXITCODE}: $output"
    }
}

function Get-FullPath([string] $Path) {
    $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Path).TrimEnd('\')
}

# What is in these folders runs or is trusted as SYSTEM, and any user may add files below C:\.
function New-PrivateFolder([string] $Path) {
    $null = [System.IO.Directory]::CreateDirectory($Path)
    Invoke-Program icacls.exe @($Path, '/inheritance:r', '/grant:r', '*S-1-5-18:(OI)(CI)F', '*S-1-5-32-544:(OI)(CI)F')
}

# A program that is running can be renamed but not overwritten.
function Install-File([string] $From, [string] $To) {
    if ((Test-Path -LiteralPath $To) -and
        (Get-FileHash -LiteralPath $From).Hash -eq (Get-FileHash -LiteralPath $To).Hash) {
        return
    }
    Copy-Item -LiteralPath $From -Destination "$To.new" -Force
    if (Test-Path -LiteralPath $To) {
        Move-Item -LiteralPath $To -Destination "$To.old" -Force
    }
    Move-Item -LiteralPath "$To.new" -Destination $To
    Remove-Item -LiteralPath "$To.old" -ErrorAction SilentlyContinue
}

function Format-Setting([string] $Key, [string] $Value) {
    '{0} = "{1}"' -f $Key, $Value.Replace('\', '\\')
}

# A mandatory parameter would make PowerShell wait for an answer.
foreach ($name in 'Kubeconfig', 'ClusterSubnets', 'ServiceCidrs') {
    if (-not (Get-Variable -Name $name -ValueOnly)) {
        throw "-$name is required; see Get-Help $PSCommandPath"
    }
}
if (-not $Source) {
    $Source = $PSScriptRoot
}
$Kubeconfig, $Source, $InstallDir, $CniBinDir, $CniConfDir =
    $Kubeconfig, $Source, $InstallDir, $CniBinDir, $CniConfDir | ForEach-Object { Get-FullPath $_ }
$newAgent = Join-Path $Source 'ovnkube-rs.exe'
$newPlugin = Join-Path $Source 'ovn-k8s-cni-overlay.exe'
foreach ($file in $Kubeconfig, $newAgent, $newPlugin) {
    if (-not (Test-Path -LiteralPath $file -PathType Leaf)) {
        throw "$file does not exist"
    }
}
if (-not (Get-Service -Name hns -ErrorAction SilentlyContinue)) {
    throw 'The Host Network Service is missing: run Install-WindowsFeature Containers, and reboot'
}

$agent = Join-Path $InstallDir 'ovnkube-rs.exe'
$credentials = Join-Path $InstallDir 'kubeconfig'
$config = Join-Path $InstallDir 'ovn_k8s.conf'
$log = Join-Path $InstallDir 'ovnkube-rs.log'
$settings = @(
    '[default]'
    Format-Setting 'cluster-subnets' ($ClusterSubnets -join ',')
    '[kubernetes]'
    Format-Setting 'kubeconfig' $credentials
    Format-Setting 'service-cidrs' ($ServiceCidrs -join ',')
    '[gateway]'
    Format-Setting 'nodeport' 'true'
    '[hybridoverlay]'
    Format-Setting 'hybrid-overlay-vxlan-port' $VxlanPort
    '[cni]'
    Format-Setting 'conf-dir' $CniConfDir
    '[logging]'
    Format-Setting 'logfile' $log
    '[ovnkubernetesfeature]'
    Format-Setting 'enable-admin-network-policy' $AdminNetworkPolicy.IsPresent.ToString().ToLowerInvariant()
    Format-Setting 'enable-egress-firewall' $EgressFirewall.IsPresent.ToString().ToLowerInvariant()
    '[windows]'
    Format-Setting 'kube-proxy' $KubeProxy.IsPresent.ToString().ToLowerInvariant()
) + $ExtraConfig

foreach ($folder in $InstallDir, $CniBinDir, $CniConfDir) {
    New-PrivateFolder $folder
}
$service = Get-Service -Name $ServiceName -ErrorAction SilentlyContinue
if ($service) {
    Stop-Service -Name $ServiceName
}
Install-File $newAgent $agent
Install-File $newPlugin (Join-Path $CniBinDir 'ovn-k8s-cni-overlay.exe')
Install-File $Kubeconfig $credentials
Set-Content -LiteralPath $config -Value $settings -Encoding UTF8

Remove-NetFirewallRule -Name $FirewallRule -ErrorAction SilentlyContinue
$null = New-NetFirewallRule -Name $FirewallRule -DisplayName 'ovnkube-rs overlay (VXLAN)' `
    -Direction Inbound -Action Allow -Protocol UDP -LocalPort $VxlanPort

# It does not depend on hns, or restarting that would stop the agent that has to repair the damage.
$commandLine = '"{0}" --windows-service --init-node {1} --config-file "{2}"' -f $agent, $NodeName, $config
if ($service) {
    $changed = Get-CimInstance -ClassName Win32_Service -Filter "Name='$ServiceName'" |
        Invoke-CimMethod -MethodName Change -Arguments @{ PathName = $commandLine }
    if ($changed.ReturnValue -ne 0) {
        throw "Cannot change the service ${ServiceName}: error $($changed.ReturnValue)"
    }
} else {
    $null = New-Service -Name $ServiceName -BinaryPathName $commandLine -StartupType Automatic `
        -Description 'The OVN-Kubernetes node agent'
}
Invoke-Program sc.exe @('failure', $ServiceName, 'reset=', '0', 'actions=', 'restart/5000')
Invoke-Program sc.exe @('failureflag', $ServiceName, '1')

try {
    Start-Service -Name $ServiceName
} catch {
    throw "The service did not start. Bad settings are shown by running this in a console: $commandLine"
}
# Credentials that cannot be read end the agent just after it has started.
Start-Sleep -Seconds 2
if ((Get-Service -Name $ServiceName).Status -ne 'Running') {
    throw "The agent stopped: $(Get-Content -LiteralPath $log -Tail 3 -ErrorAction SilentlyContinue)"
}
Write-Output "ovnkube-rs is running as node $NodeName; its log is $log"
