//! The way back to Go ovnkube.
