//! The adapter that has the node's address, and its IPv4 routes.
#![expect(unsafe_code, reason = "the boundary to Windows")]

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::ptr::null_mut;

use ipnetwork::Ipv4Network;
use serde::{Deserialize, Serialize};
use windows_sys::Win32::Foundation::{ERROR_OBJECT_ALREADY_EXISTS, NO_ERROR, WIN32_ERROR};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    CreateIpForwardEntry2, FreeMibTable, GetIfEntry2, GetIpForwardTable2, GetUnicastIpAddressTable,
    InitializeIpForwardEntry, MIB_IF_ROW2, MIB_IPFORWARD_ROW2,
};
use windows_sys::Win32::Networking::WinSock::{
    AF_INET, MIB_IPPROTO_LOCAL, MIB_IPPROTO_NETMGMT, SOCKADDR_IN, SOCKADDR_INET,
};

use crate::net::Mac;

pub(super) struct Adapter {
    index: u32,
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Route {
    pub destination: Ipv4Network,
    /// Unspecified where the destination is on the link.
    next_hop: Ipv4Addr,
    metric: u32,
}

impl Adapter {
    pub fn with_address(address: IpAddr) -> io::Result<Option<Self>> {
        let mut table = null_mut();
        // SAFETY: `table` is a place for a pointer.
        checked(unsafe { GetUnicastIpAddressTable(AF_INET, &mut table) })?;
        // SAFETY: the table holds that many rows, and is ours to free.
        let rows =
            unsafe { copy_rows_and_free(table, &raw const (*table).Table, (*table).NumEntries) };
        let Some(row) = rows.iter().find(|row| ipv4(&row.Address) == address) else {
            return Ok(None);
        };
        let mut entry = MIB_IF_ROW2 {
            InterfaceIndex: row.InterfaceIndex,
            ..MIB_IF_ROW2::default()
        };
        // SAFETY: `entry` is a whole row.
        checked(unsafe { GetIfEntry2(&mut entry) })?;
        let alias = entry.Alias.split(|unit| *unit == 0).next();
        let [a, b, c, d, e, f, ..] = entry.PhysicalAddress;
        Ok(Some(Self {
            index: entry.InterfaceIndex,
            name: String::from_utf16_lossy(alias.unwrap_or_default()),
            mac: Mac([a, b, c, d, e, f]),
            mtu: entry.Mtu,
        }))
    }

    /// The adapter's routes, except those that Windows derives from its addresses.
    pub fn routes(&self) -> io::Result<Vec<Route>> {
        let mut table = null_mut();
        // SAFETY: `table` is a place for a pointer.
        checked(unsafe { GetIpForwardTable2(AF_INET, &mut table) })?;
        // SAFETY: the table holds that many rows, and is ours to free.
        let mut rows =
            unsafe { copy_rows_and_free(table, &raw const (*table).Table, (*table).NumEntries) };
        rows.retain(|row| row.InterfaceIndex == self.index && row.Protocol != MIB_IPPROTO_LOCAL);
        let route = |row: &MIB_IPFORWARD_ROW2| {
            let prefix = &row.DestinationPrefix;
            Some(Route {
                destination: Ipv4Network::new(ipv4(&prefix.Prefix), prefix.PrefixLength).ok()?,
                next_hop: ipv4(&row.NextHop),
                metric: row.Metric,
            })
        };
        Ok(rows.iter().filter_map(route).collect())
    }

    pub fn add_route(&self, route: &Route) -> io::Result<()> {
        let mut row = MIB_IPFORWARD_ROW2::default();
        // SAFETY: `row` is a whole row.
        unsafe { InitializeIpForwardEntry(&mut row) };
        row.InterfaceIndex = self.index;
        row.DestinationPrefix.Prefix = socket_address(route.destination.network());
        row.DestinationPrefix.PrefixLength = route.destination.prefix();
        row.NextHop = socket_address(route.next_hop);
        row.Metric = route.metric;
        row.Protocol = MIB_IPPROTO_NETMGMT;
        // SAFETY: `row` is a whole row.
        match unsafe { CreateIpForwardEntry2(&row) } {
            ERROR_OBJECT_ALREADY_EXISTS => Ok(()),
            code => checked(code),
        }
    }
}

/// Copies the rows out of a table of the IP helper, and frees it.
///
/// # Safety
/// `first` starts `count` rows inside `table`, which is not used again.
unsafe fn copy_rows_and_free<T, Row: Copy>(
    table: *mut T,
    first: *const [Row; 1],
    count: u32,
) -> Vec<Row> {
    // SAFETY: the caller's promise.
    unsafe {
        let rows = std::slice::from_raw_parts(first.cast::<Row>(), count as usize).to_vec();
        FreeMibTable(table.cast());
        rows
    }
}

fn ipv4(address: &SOCKADDR_INET) -> Ipv4Addr {
    // SAFETY: only IPv4 tables are asked for, and any four bytes are an address.
    unsafe { address.Ipv4.sin_addr.S_un.S_addr }
        .to_ne_bytes()
        .into()
}

fn socket_address(address: Ipv4Addr) -> SOCKADDR_INET {
    let mut ipv4 = SOCKADDR_IN {
        sin_family: AF_INET,
        ..SOCKADDR_IN::default()
    };
    ipv4.sin_addr.S_un.S_addr = u32::from_ne_bytes(address.octets());
    let mut socket = SOCKADDR_INET::default();
    socket.Ipv4 = ipv4;
    socket
}

fn checked(code: WIN32_ERROR) -> io::Result<()> {
    match code {
        NO_ERROR => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.cast_signed())),
    }
}
