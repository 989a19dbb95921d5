//! The exports of `computenetwork.dll`. A handle is a boxed id.
//!
//! Every function trusts its caller's pointers, as the real ones do.
#![expect(unsafe_code, reason = "the boundary to the program under test")]
#![expect(
    unsafe_op_in_unsafe_fn,
    reason = "each function is that boundary as a whole"
)]

use std::ptr::null_mut;

use serde_json::{Value, json};
use windows_sys::Win32::Foundation::{E_FAIL, E_INVALIDARG, HCN_E_INVALID_JSON, S_OK};
use windows_sys::Win32::System::Com::CoTaskMemAlloc;
use windows_sys::core::{GUID, HRESULT, PCWSTR, PWSTR};

use crate::host::{Host, Refusal};
use crate::schema::Query;
use crate::service::{Kind, check_version, parse};

type Handle = *mut String;

/// Exports `function`, with an error record as its last parameter.
macro_rules! export {
    ($function:ident($($name:ident: $type:ty),*) |$host:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $function($($name: $type,)* record: *mut PWSTR) -> HRESULT {
            answer(stringify!($function), record, |$host| {
                $body;
                Ok(())
            })
        }
    };
}

macro_rules! handles {
    ($kind:expr, $open:ident, $close:ident) => {
        export!($open(id: &GUID, handle: *mut Handle) |host| {
            host.find($kind, &text_of(id))?;
            *handle = Box::into_raw(Box::new(text_of(id)))
        });

        #[unsafe(no_mangle)]
        unsafe extern "system" fn $close(handle: Handle) -> HRESULT {
            drop(Box::from_raw(handle));
            S_OK
        }
    };
}

macro_rules! objects {
    ($kind:expr, $enumerate:ident, $query:ident, $delete:ident) => {
        export!($enumerate(query: PCWSTR, ids: *mut PWSTR) |host| {
            check_version(&parse::<Query>(&document(query)?)?.schema_version)?;
            *ids = returned(&host.objects($kind).keys().cloned().collect())
        });
        export!($query(id: &String, query: PCWSTR, properties: *mut PWSTR) |host| {
            check_version(&parse::<Query>(&document(query)?)?.schema_version)?;
            *properties = returned(host.find($kind, id)?)
        });
        export!($delete(id: &GUID) |host| host.delete($kind, &text_of(id))?);
    };
}

handles!(Kind::Network, HcnOpenNetwork, HcnCloseNetwork);
handles!(Kind::Endpoint, HcnOpenEndpoint, HcnCloseEndpoint);
handles!(Kind::Balancer, HcnOpenLoadBalancer, HcnCloseLoadBalancer);
handles!(Kind::Namespace, HcnOpenNamespace, HcnCloseNamespace);
objects!(
    Kind::Network,
    HcnEnumerateNetworks,
    HcnQueryNetworkProperties,
    HcnDeleteNetwork
);
objects!(
    Kind::Endpoint,
    HcnEnumerateEndpoints,
    HcnQueryEndpointProperties,
    HcnDeleteEndpoint
);
objects!(
    Kind::Balancer,
    HcnEnumerateLoadBalancers,
    HcnQueryLoadBalancerProperties,
    HcnDeleteLoadBalancer
);

export!(HcnCreateNetwork(id: &GUID, settings: PCWSTR, made: *mut Handle) |host| {
    *made = created(id, || host.create_network(document(settings)?))?
});
export!(HcnCreateEndpoint(network: &String, id: &GUID, settings: PCWSTR, made: *mut Handle) |host| {
    *made = created(id, || host.create_endpoint(network, document(settings)?))?
});
export!(HcnCreateLoadBalancer(id: &GUID, settings: PCWSTR, made: *mut Handle) |host| {
    *made = created(id, || host.create_balancer(document(settings)?))?
});
export!(HcnModifyNetwork(id: &String, request: PCWSTR) |host| {
    host.modify_network(id, &document(request)?)?
});
export!(HcnModifyEndpoint(id: &String, request: PCWSTR) |host| {
    host.modify_endpoint(id, &document(request)?)?
});
export!(HcnModifyNamespace(id: &String, request: PCWSTR) |host| {
    host.modify_namespace(id, &document(request)?)?
});

unsafe fn answer(
    function: &str,
    record: *mut PWSTR,
    work: impl FnOnce(&mut Host) -> Result<(), Refusal>,
) -> HRESULT {
    let outcome = Host::with(|host| {
        if let Some(code) = host.failing.get(function) {
            return Err((code.cast_signed(), "a test asked for this".to_owned()));
        }
        let outcome = work(host);
        let verbs = ["Create", "Modify", "Delete"];
        match &outcome {
            Ok(()) if verbs.iter().any(|verb| function.contains(verb)) => {
                host.changes.push(function.to_owned());
            }
            Err((HCN_E_INVALID_JSON, why)) => host.malformed.push(format!("{function}: {why}")),
            _ => {}
        }
        outcome
    });
    *record = null_mut();
    match outcome.unwrap_or_else(|error| Err((E_FAIL, error.to_string()))) {
        Ok(()) => S_OK,
        Err((code, why)) => {
            *record = returned(&json!({"Success": false, "Error": why, "ErrorCode": code}));
            code
        }
    }
}

fn created(id: &GUID, create: impl FnOnce() -> Result<String, Refusal>) -> Result<Handle, Refusal> {
    if text_of(id) != text_of(&GUID::from_u128(0)) {
        return Err((E_INVALIDARG, "the stand-in chooses every id".to_owned()));
    }
    Ok(Box::into_raw(Box::new(create()?)))
}

unsafe fn document(text: PCWSTR) -> Result<Value, Refusal> {
    let mut length = 0;
    while *text.add(length) != 0 {
        length += 1;
    }
    let text = String::from_utf16_lossy(std::slice::from_raw_parts(text, length));
    serde_json::from_str(&text).map_err(|error| (HCN_E_INVALID_JSON, error.to_string()))
}

unsafe fn returned(value: &Value) -> PWSTR {
    let units: Vec<u16> = format!("{value}\0").encode_utf16().collect();
    let copy: PWSTR = CoTaskMemAlloc(size_of_val(units.as_slice())).cast();
    copy.copy_from(units.as_ptr(), units.len());
    copy
}

fn text_of(id: &GUID) -> String {
    let tail = format!("{:016X}", u64::from_be_bytes(id.data4));
    let (short, long) = tail.split_at(4);
    format!(
        "{:08X}-{:04X}-{:04X}-{short}-{long}",
        id.data1, id.data2, id.data3
    )
}
