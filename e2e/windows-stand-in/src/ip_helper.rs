//! The exports of `iphlpapi.dll` that concern addresses and routes.
#![expect(unsafe_code, reason = "the boundary to the program under test")]
#![expect(
    unsafe_op_in_unsafe_fn,
    reason = "each function is that boundary as a whole"
)]

use std::ffi::c_void;
use std::net::Ipv4Addr;

use windows_sys::Win32::Foundation::{
    ERROR_FILE_NOT_FOUND, ERROR_GEN_FAILURE, ERROR_INVALID_PARAMETER, ERROR_OBJECT_ALREADY_EXISTS,
    NO_ERROR, WIN32_ERROR,
};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    MIB_IF_ROW2, MIB_IPFORWARD_ROW2, MIB_UNICASTIPADDRESS_ROW,
};
use windows_sys::Win32::Networking::WinSock::{AF_INET, MIB_IPPROTO_NETMGMT, SOCKADDR_INET};
use windows_sys::Win32::System::Com::{CoTaskMemAlloc, CoTaskMemFree};

use crate::host::{Host, Route};

#[unsafe(no_mangle)]
unsafe extern "system" fn GetUnicastIpAddressTable(_: u16, table: *mut *mut u32) -> WIN32_ERROR {
    answer(|host| {
        let rows = host.adapters.iter().filter_map(|adapter| {
            Some(MIB_UNICASTIPADDRESS_ROW {
                Address: socket(adapter.address?),
                InterfaceIndex: adapter.index,
                ..Default::default()
            })
        });
        *table = allocated(&rows.collect::<Vec<_>>());
        NO_ERROR
    })
}

#[unsafe(no_mangle)]
extern "system" fn GetIfEntry2(row: &mut MIB_IF_ROW2) -> WIN32_ERROR {
    answer(|host| {
        let Some(adapter) = (host.adapters.iter()).find(|it| it.index == row.InterfaceIndex) else {
            return ERROR_FILE_NOT_FOUND;
        };
        let name: Vec<u16> = adapter.name.encode_utf16().chain([0]).collect();
        row.Alias[..name.len()].copy_from_slice(&name);
        row.PhysicalAddress[..6].copy_from_slice(&adapter.mac);
        row.PhysicalAddressLength = 6;
        row.Mtu = 1500;
        NO_ERROR
    })
}

#[unsafe(no_mangle)]
unsafe extern "system" fn GetIpForwardTable2(_: u16, table: *mut *mut u32) -> WIN32_ERROR {
    answer(|host| {
        let rows = host.routes.iter().map(|route| {
            let mut row = MIB_IPFORWARD_ROW2 {
                InterfaceIndex: route.adapter,
                NextHop: socket(route.next_hop),
                Metric: route.metric,
                Protocol: MIB_IPPROTO_NETMGMT,
                ..Default::default()
            };
            row.DestinationPrefix.Prefix = socket(route.destination);
            row.DestinationPrefix.PrefixLength = route.prefix;
            row
        });
        *table = allocated(&rows.collect::<Vec<_>>());
        NO_ERROR
    })
}

#[unsafe(no_mangle)]
extern "system" fn InitializeIpForwardEntry(row: &mut MIB_IPFORWARD_ROW2) {
    *row = MIB_IPFORWARD_ROW2 {
        ValidLifetime: u32::MAX,
        PreferredLifetime: u32::MAX,
        ..Default::default()
    };
}

#[unsafe(no_mangle)]
unsafe extern "system" fn CreateIpForwardEntry2(row: &MIB_IPFORWARD_ROW2) -> WIN32_ERROR {
    let [destination, next_hop] = [row.DestinationPrefix.Prefix, row.NextHop].map(|it| it.Ipv4);
    if [destination.sin_family, next_hop.sin_family] != [AF_INET; 2] || row.ValidLifetime == 0 {
        return ERROR_INVALID_PARAMETER;
    }
    let route = Route {
        adapter: row.InterfaceIndex,
        destination: u32::from_be(destination.sin_addr.S_un.S_addr).into(),
        prefix: row.DestinationPrefix.PrefixLength,
        next_hop: u32::from_be(next_hop.sin_addr.S_un.S_addr).into(),
        metric: row.Metric,
    };
    answer(|host| {
        if host.routes.contains(&route) {
            return ERROR_OBJECT_ALREADY_EXISTS;
        }
        host.routes.push(route);
        host.changes.push("CreateIpForwardEntry2".to_owned());
        NO_ERROR
    })
}

#[unsafe(no_mangle)]
unsafe extern "system" fn FreeMibTable(table: *const c_void) {
    CoTaskMemFree(table);
}

fn answer(work: impl FnOnce(&mut Host) -> WIN32_ERROR) -> WIN32_ERROR {
    Host::with(work).unwrap_or(ERROR_GEN_FAILURE)
}

fn socket(address: Ipv4Addr) -> SOCKADDR_INET {
    let mut socket = SOCKADDR_INET::default();
    socket.Ipv4.sin_family = AF_INET;
    socket.Ipv4.sin_addr.S_un.S_addr = address.to_bits().to_be();
    socket
}

/// Allocates an IP Helper table: a count, and then the rows at their own alignment.
unsafe fn allocated<Row>(rows: &[Row]) -> *mut u32 {
    let table: *mut u32 = CoTaskMemAlloc(align_of::<Row>() + size_of_val(rows)).cast();
    *table = rows.len() as u32;
    let first = table.byte_add(align_of::<Row>()).cast::<Row>();
    first.copy_from(rows.as_ptr(), rows.len());
    table
}
