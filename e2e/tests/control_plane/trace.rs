//! `explain --trace`.
