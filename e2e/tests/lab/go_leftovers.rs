//! What Go ovnkube leaves on a host.
