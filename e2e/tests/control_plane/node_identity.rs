//! An agent's own certificate.
