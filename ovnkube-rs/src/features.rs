//! What is built on the topology, one folder each. No feature imports another.

mod hybrid_overlay;
pub(crate) mod network_policy;
pub(crate) mod services;

#[cfg(all(test, target_os = "linux"))]
pub(crate) use hybrid_overlay::OVERLAY_ADDRESS;

/// The list of features. To add one, nest another pair.
type Features = (
    services::Services,
    (
        network_policy::NetworkPolicies,
        hybrid_overlay::HybridOverlay,
    ),
);

/// The model with every feature.
pub(crate) type Model = crate::model::Model<Features>;
