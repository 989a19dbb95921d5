//! Captures the packets of one pod.
