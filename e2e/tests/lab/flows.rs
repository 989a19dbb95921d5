//! `flows`, the drop counters and flow export.
