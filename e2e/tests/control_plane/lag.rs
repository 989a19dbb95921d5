//! How far OVN is behind what the controller wrote.
