//! Why an attachment or a claim has no addresses.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use crate::net::Mac;

/// No message names the other holder, which may be another tenant's.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum AttachmentProblem {
    #[error("it awaits its node's subnet, or the controller that allocates for it")]
    Pending,
    #[error("its node has no OVN; run the pod on a Linux node")]
    NoSwitch,
    #[error("no address is free in {0}; it gets one as soon as another pod there ends")]
    Exhausted(IpNetwork),
    #[error("the network's switch has no free port; it gets one as soon as another pod there ends")]
    NoTunnelId,
    #[error(
        "{0} is not an address that a pod may have there; ask for another, or delete the pod to get one"
    )]
    Unusable(IpAddr),
    #[error("{0} would be its second address in one subnet; ask for one in each")]
    SecondAddress(IpAddr),
    #[error("the network's name or role has changed since the pod joined it; delete the pod")]
    NetworkChanged,
    #[error("the address {0} is in use; ask for another, or delete the pod to get a free one")]
    AddressTaken(IpAddr),
    #[error("the MAC {0} is in use; ask for another, or delete the pod to get a free one")]
    MacTaken(Mac),
    #[error("its tunnel id is in use; delete the pod to get a free one")]
    TunnelIdTaken,
    #[error("a MAC or an address on a primary network needs --enable-preconfigured-udn-addresses")]
    NotPreconfigurable,
    #[error("the IPAMClaim {0} does not exist, or is for another network")]
    NoClaim(SmolStr),
    #[error(
        "a pod of another virtual machine uses the IPAMClaim {0}; it gets it when that pod ends"
    )]
    ClaimTaken(SmolStr),
}

impl AttachmentProblem {
    pub fn is_pending(&self) -> bool {
        *self == Self::Pending
    }

    /// The reason in an IPAMClaim's condition.
    pub(super) fn reason(&self) -> &'static str {
        match self {
            Self::Exhausted(_) => "SubnetExhausted",
            Self::AddressTaken(_) => "IPAddressConflict",
            Self::MacTaken(_) => "MACAddressConflict",
            _ => "InternalError",
        }
    }
}
