//! The commands that reach the agents through the API server.
