//! What `status`, the probes and the alerts say when a daemon fails.
