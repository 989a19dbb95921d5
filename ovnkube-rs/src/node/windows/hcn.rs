//! Safe wrappers for the Host Compute Network (HCN) API in `computenetwork.dll`. Each call blocks,
//! some for many seconds.
#![expect(unsafe_code, reason = "the boundary to Windows")]

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windows_sys::Win32::Foundation::{HCN_E_ENDPOINT_NOT_FOUND, HCN_E_NETWORK_NOT_FOUND};
use windows_sys::Win32::System::Com::CoTaskMemFree;
use windows_sys::Win32::System::HostComputeNetwork as dll;
use windows_sys::core::{GUID, HRESULT, PCWSTR, PWSTR};

use crate::node::windows_plan::network::PolicyChange;
use crate::node::windows_plan::schema::{Guid, HcnEndpoint, LoadBalancer, Network, Policy};

/// `ERROR_NOT_FOUND`, which stands in where a kind has no code of its own.
const ELEMENT_NOT_FOUND: HRESULT = 0x8007_0490_u32.cast_signed();
/// Asks the service to choose an id.
const ANY_ID: GUID = GUID::from_u128(0);

#[derive(Debug, thiserror::Error)]
#[error("the Host Network Service cannot {action}")]
pub(crate) struct HcnError {
    action: String,
    #[source]
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("{code:#010X}, {} {record}", io::Error::from_raw_os_error(*code))]
    Refused { code: HRESULT, record: String },
    #[error("its answer is unreadable: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl HcnError {
    pub(super) fn is_not_found(&self) -> bool {
        let absent = [
            HCN_E_NETWORK_NOT_FOUND,
            HCN_E_ENDPOINT_NOT_FOUND,
            ELEMENT_NOT_FOUND,
        ];
        matches!(self.cause, Cause::Refused { code, .. } if absent.contains(&code))
    }

    pub(super) fn is_unreadable(&self) -> bool {
        matches!(self.cause, Cause::Unreadable(_))
    }
}

type Raw = *const c_void;
type Open = unsafe extern "system" fn(*const GUID, *mut *mut c_void, *mut PWSTR) -> HRESULT;
type Close = unsafe extern "system" fn(Raw) -> HRESULT;
type Modify = unsafe extern "system" fn(Raw, PCWSTR, *mut PWSTR) -> HRESULT;

/// The functions for one kind of object.
pub(super) struct Functions {
    enumerate: unsafe extern "system" fn(PCWSTR, *mut PWSTR, *mut PWSTR) -> HRESULT,
    open: Open,
    query: unsafe extern "system" fn(Raw, PCWSTR, *mut PWSTR, *mut PWSTR) -> HRESULT,
    delete: unsafe extern "system" fn(*const GUID, *mut PWSTR) -> HRESULT,
    close: Close,
}

pub(super) trait Object: Serialize + DeserializeOwned {
    const KIND: &str;
    const FUNCTIONS: Functions;

    /// The object's name in logs and errors.
    fn label(&self) -> String;

    /// The network in which the object is created, if its kind needs one.
    fn parent(&self) -> Option<Guid> {
        None
    }

    /// # Safety
    /// `parent` is an open network where there is one, and `settings` ends in a zero.
    unsafe fn create(
        parent: Raw,
        settings: PCWSTR,
        made: &mut *mut c_void,
        record: &mut PWSTR,
    ) -> HRESULT;
}

impl Object for Network {
    const KIND: &str = "network";
    const FUNCTIONS: Functions = Functions {
        enumerate: dll::HcnEnumerateNetworks,
        open: dll::HcnOpenNetwork,
        query: dll::HcnQueryNetworkProperties,
        delete: dll::HcnDeleteNetwork,
        close: dll::HcnCloseNetwork,
    };

    fn label(&self) -> String {
        self.name.clone()
    }

    unsafe fn create(_: Raw, text: PCWSTR, made: &mut *mut c_void, record: &mut PWSTR) -> HRESULT {
        // SAFETY: the caller's promise.
        unsafe { dll::HcnCreateNetwork(&ANY_ID, text, made, record) }
    }
}

impl Object for HcnEndpoint {
    const KIND: &str = "endpoint";
    const FUNCTIONS: Functions = Functions {
        enumerate: dll::HcnEnumerateEndpoints,
        open: dll::HcnOpenEndpoint,
        query: dll::HcnQueryEndpointProperties,
        delete: dll::HcnDeleteEndpoint,
        close: dll::HcnCloseEndpoint,
    };

    fn label(&self) -> String {
        self.name.clone()
    }

    fn parent(&self) -> Option<Guid> {
        self.host_compute_network
    }

    unsafe fn create(on: Raw, text: PCWSTR, made: &mut *mut c_void, record: &mut PWSTR) -> HRESULT {
        // SAFETY: the caller's promise.
        unsafe { dll::HcnCreateEndpoint(on, &ANY_ID, text, made, record) }
    }
}

impl Object for LoadBalancer {
    const KIND: &str = "load balancer";
    const FUNCTIONS: Functions = Functions {
        enumerate: dll::HcnEnumerateLoadBalancers,
        open: dll::HcnOpenLoadBalancer,
        query: dll::HcnQueryLoadBalancerProperties,
        delete: dll::HcnDeleteLoadBalancer,
        close: dll::HcnCloseLoadBalancer,
    };

    fn label(&self) -> String {
        let port = self.port_mappings.first().map(|it| it.external_port);
        format!("{}:{}", self.frontend_vips.join(","), port.unwrap_or(0))
    }

    unsafe fn create(_: Raw, text: PCWSTR, made: &mut *mut c_void, record: &mut PWSTR) -> HRESULT {
        // SAFETY: the caller's promise.
        unsafe { dll::HcnCreateLoadBalancer(&ANY_ID, text, made, record) }
    }
}

pub(super) fn ids<T: Object>() -> Result<Vec<Guid>, HcnError> {
    attempt(format!("list each {}", T::KIND), || {
        let (query, mut ids) = (versioned(json!({})), ReturnedString::default());
        // SAFETY: the query ends in a zero, and the other two are places for a string.
        call(|record| unsafe { (T::FUNCTIONS.enumerate)(query.as_ptr(), &mut ids.0, record) })?;
        Ok(match ids.text().as_str() {
            "" => Vec::new(),
            text => serde_json::from_str::<Option<_>>(text)?.unwrap_or_default(),
        })
    })
}

/// `None` if it no longer exists.
pub(super) fn get<T: Object>(id: Guid) -> Result<Option<T>, HcnError> {
    unless_absent(attempt(format!("show {} {id}", T::KIND), || {
        let handle = Handle::open(id, T::FUNCTIONS.open, T::FUNCTIONS.close)?;
        Ok(serde_json::from_value(handle.properties::<T>()?)?)
    }))
}

pub(super) fn create<T: Object>(object: &T) -> Result<Guid, HcnError> {
    attempt(format!("create {} {}", T::KIND, object.label()), || {
        let open = |id| Handle::open(id, dll::HcnOpenNetwork, dll::HcnCloseNetwork);
        let parent = object.parent().map(open).transpose()?;
        let parent_raw = parent.as_ref().map_or(null_mut(), |it| it.raw);
        let settings = versioned(json!(object));
        let mut made = Handle::empty(T::FUNCTIONS.close);
        // SAFETY: `parent` stays open, and `versioned` ends its text in a zero.
        call(|record| unsafe { T::create(parent_raw, settings.as_ptr(), &mut made.raw, record) })?;
        let id = made.properties::<T>()?.get("ID").cloned();
        Ok(serde_json::from_value(id.unwrap_or_default())?)
    })
}

/// Succeeds if it is gone already.
pub(super) fn delete<T: Object>(id: Guid) -> Result<(), HcnError> {
    let deleted = attempt(format!("delete {} {id}", T::KIND), || {
        // SAFETY: both pointers are to live values.
        call(|record| unsafe { (T::FUNCTIONS.delete)(&guid(id), record) })
    });
    unless_absent(deleted).map(drop)
}

pub(super) fn change_policy(network: Guid, change: &PolicyChange) -> Result<(), HcnError> {
    let (verb, policy) = match change {
        PolicyChange::Add(policy) => ("Add", policy),
        PolicyChange::Remove(policy) => ("Remove", policy),
    };
    let (kind, settings) = (&policy.r#type, &policy.settings);
    attempt(format!("{} {kind} {settings}", verb.to_lowercase()), || {
        let handle = Handle::open(network, dll::HcnOpenNetwork, dll::HcnCloseNetwork)?;
        let settings = json!({"Policies": [policy]});
        handle.modify(dll::HcnModifyNetwork, verb, "Policy", settings)
    })
}

/// Replaces all of an endpoint's policies in one call.
pub(super) fn replace_policies(endpoint: Guid, policies: &[Policy]) -> Result<(), HcnError> {
    attempt(
        format!("update the policies of endpoint {endpoint}"),
        || {
            let handle = Handle::open(endpoint, dll::HcnOpenEndpoint, dll::HcnCloseEndpoint)?;
            let settings = json!({"Policies": policies});
            handle.modify(dll::HcnModifyEndpoint, "Update", "Policy", settings)
        },
    )
}

pub(super) fn attach(endpoint: Guid, namespace: Guid) -> Result<(), HcnError> {
    let action = format!("add an endpoint to namespace {namespace}");
    attempt(action, || change_namespace(namespace, "Add", endpoint))
}

pub(super) fn detach(endpoint: Guid, namespace: Guid) -> Result<(), HcnError> {
    let action = format!("take an endpoint out of namespace {namespace}");
    let detached = attempt(action, || change_namespace(namespace, "Remove", endpoint));
    unless_absent(detached).map(drop)
}

pub(super) fn namespace_exists(id: Guid) -> Result<bool, HcnError> {
    let opened = attempt(format!("open namespace {id}"), || {
        Handle::open(id, dll::HcnOpenNamespace, dll::HcnCloseNamespace)
    });
    Ok(unless_absent(opened)?.is_some())
}

fn change_namespace(namespace: Guid, verb: &str, endpoint: Guid) -> Result<(), Cause> {
    let handle = Handle::open(namespace, dll::HcnOpenNamespace, dll::HcnCloseNamespace)?;
    let settings = json!({"EndpointId": endpoint.to_string()});
    handle.modify(dll::HcnModifyNamespace, verb, "Endpoint", settings)
}

fn attempt<T>(action: String, work: impl FnOnce() -> Result<T, Cause>) -> Result<T, HcnError> {
    work().map_err(|cause| HcnError { action, cause })
}

fn unless_absent<T>(outcome: Result<T, HcnError>) -> Result<Option<T>, HcnError> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Calls `function` with a pointer for its error record. A record means failure, even if the result
/// is `S_OK`.
fn call(function: impl FnOnce(&mut PWSTR) -> HRESULT) -> Result<(), Cause> {
    let mut record = ReturnedString::default();
    let code = function(&mut record.0);
    match (code, record.text()) {
        (0.., record) if record.is_empty() => Ok(()),
        (code, record) => Err(Cause::Refused { code, record }),
    }
}

struct Handle {
    raw: *mut c_void,
    close: Close,
}

impl Handle {
    fn empty(close: Close) -> Self {
        let raw = null_mut();
        Self { raw, close }
    }

    fn open(id: Guid, open: Open, close: Close) -> Result<Self, Cause> {
        let mut handle = Self::empty(close);
        // SAFETY: all three pointers are to live values.
        call(|record| unsafe { open(&guid(id), &mut handle.raw, record) })?;
        Ok(handle)
    }

    fn properties<T: Object>(&self) -> Result<Value, Cause> {
        let (query, mut text) = (versioned(json!({})), ReturnedString::default());
        // SAFETY: the handle is open, and the query ends in a zero.
        call(|record| unsafe {
            (T::FUNCTIONS.query)(self.raw, query.as_ptr(), &mut text.0, record)
        })?;
        Ok(serde_json::from_str(&text.text())?)
    }

    fn modify(&self, modify: Modify, verb: &str, what: &str, settings: Value) -> Result<(), Cause> {
        let request = json!({"RequestType": verb, "ResourceType": what, "Settings": settings});
        let request = wide(&request.to_string());
        // SAFETY: the handle is open, and the request ends in a zero.
        call(|record| unsafe { modify(self.raw, request.as_ptr(), record) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the handle is open, and is not used again.
            unsafe { (self.close)(self.raw) };
        }
    }
}

/// A string that the library allocated, or null.
#[derive(Default)]
struct ReturnedString(PWSTR);

impl ReturnedString {
    fn text(&self) -> String {
        if self.0.is_null() {
            return String::new();
        }
        // SAFETY: the library ends its strings in a zero, and nothing past that is read.
        let units = (0..).map(|at| unsafe { self.0.add(at).read() });
        String::from_utf16_lossy(&units.take_while(|unit| *unit != 0).collect::<Vec<_>>())
    }
}

impl Drop for ReturnedString {
    fn drop(&mut self) {
        // SAFETY: the library allocates with `CoTaskMemAlloc`, and null is ignored.
        unsafe { CoTaskMemFree(self.0.cast()) };
    }
}

fn guid(id: Guid) -> GUID {
    GUID::from_u128(id.as_u128())
}

fn versioned(mut object: Value) -> Vec<u16> {
    object["SchemaVersion"] = json!({"Major": 2, "Minor": 0});
    wide(&object.to_string())
}

fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
