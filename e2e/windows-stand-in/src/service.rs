//! What the Host Network Service does with a request.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windows_sys::Win32::Foundation::{
    HCN_E_ADAPTER_NOT_FOUND, HCN_E_ADDR_INVALID_OR_RESERVED, HCN_E_ENDPOINT_ALREADY_ATTACHED,
    HCN_E_ENDPOINT_NOT_FOUND, HCN_E_INVALID_IP, HCN_E_INVALID_JSON, HCN_E_INVALID_POLICY,
    HCN_E_NETWORK_ALREADY_EXISTS, HCN_E_NETWORK_NOT_FOUND, HCN_E_POLICY_ALREADY_EXISTS,
    HCN_E_POLICY_NOT_FOUND, HCN_E_PORT_ALREADY_EXISTS,
};

use crate::acl::Acls;
use crate::host::{Adapter, Host, Objects, Refusal};
use crate::schema::{self, NetworkPolicy, Request, RequestType};

const ELEMENT_NOT_FOUND: i32 = 0x8007_0490_u32.cast_signed();
const VIRTUAL_INDEX: u32 = 100;

#[derive(Clone, Copy)]
pub enum Kind {
    Network,
    Endpoint,
    Balancer,
    Namespace,
}

pub fn parse<T: DeserializeOwned>(document: &Value) -> Result<T, Refusal> {
    T::deserialize(document).map_err(|error| (HCN_E_INVALID_JSON, format!("{error} in {document}")))
}

pub fn check_version(version: &schema::Version) -> Result<(), Refusal> {
    let is_known = (version.major, version.minor) == (2, 0);
    require(
        is_known,
        HCN_E_INVALID_JSON,
        "the schema version is not 2.0",
    )
}

fn require(condition: bool, code: i32, otherwise: &str) -> Result<(), Refusal> {
    condition.then_some(()).ok_or((code, otherwise.to_owned()))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Host {
    pub fn objects(&mut self, kind: Kind) -> &mut Objects {
        match kind {
            Kind::Network => &mut self.networks,
            Kind::Endpoint => &mut self.endpoints,
            Kind::Balancer => &mut self.balancers,
            Kind::Namespace => &mut self.namespaces,
        }
    }

    pub fn find(&mut self, kind: Kind, id: &str) -> Result<&mut Value, Refusal> {
        let code = match kind {
            Kind::Network => HCN_E_NETWORK_NOT_FOUND,
            Kind::Endpoint => HCN_E_ENDPOINT_NOT_FOUND,
            Kind::Balancer | Kind::Namespace => ELEMENT_NOT_FOUND,
        };
        let object = self.objects(kind).get_mut(&id.to_uppercase());
        object.ok_or((code, format!("{id} does not exist")))
    }

    pub fn create_network(&mut self, mut document: Value) -> Result<String, Refusal> {
        let network: schema::Network = parse(&document)?;
        check_version(&network.schema_version)?;
        let is_new = self.networks.values().all(|it| it["Name"] != network.name);
        require(is_new, HCN_E_NETWORK_ALREADY_EXISTS, "the name is taken")?;
        let name = network.policies.iter().find_map(|policy| match policy {
            NetworkPolicy::NetAdapterName {
                network_adapter_name,
            } => Some(network_adapter_name),
            _ => None,
        });
        let mut usable = self.adapters.iter().filter(|it| it.address.is_some());
        let adapter = usable.find(|it| name.is_none_or(|name| it.name == *name));
        let adapter = (adapter.cloned()).ok_or((HCN_E_ADAPTER_NOT_FOUND, format!("{name:?}")))?;
        if self.networks.is_empty() {
            let switch = Adapter {
                index: VIRTUAL_INDEX,
                name: format!("vEthernet ({})", adapter.name),
                ..adapter.clone()
            };
            self.adapters.push(switch);
            self.move_address(adapter.index, VIRTUAL_INDEX);
        }
        let [high, low] = self.next_serial().to_be_bytes();
        let mac = format!("00-15-5D-AB-{high:02X}-{low:02X}");
        let added = [
            json!({"Type": "DrMacAddress", "Settings": {"Address": mac}}),
            json!({"Type": "ProviderAddress", "Settings": {"ProviderAddress": adapter.address}}),
        ];
        document["Policies"] = list(&document["Policies"]).cloned().chain(added).collect();
        Ok(self.insert(Kind::Network, document))
    }

    /// Of the old adapter's routes, only the default one follows the address.
    fn move_address(&mut self, from: u32, to: u32) {
        let old = self.adapters.iter_mut().find(|it| it.index == from);
        let address = old.and_then(|old| old.address.take());
        for adapter in self.adapters.iter_mut().filter(|it| it.index == to) {
            adapter.address = address;
        }
        (self.routes).retain(|route| route.adapter != from || route.prefix == 0);
        for route in self.routes.iter_mut().filter(|it| it.adapter == from) {
            route.adapter = to;
        }
    }

    pub fn create_endpoint(&mut self, network: &str, document: Value) -> Result<String, Refusal> {
        let endpoint: schema::Endpoint = parse(&document)?;
        check_version(&endpoint.schema_version)?;
        let is_named = endpoint.host_compute_network.eq_ignore_ascii_case(network);
        require(is_named, HCN_E_INVALID_JSON, "it names another network")?;
        let is_dashed = endpoint.mac_address.split('-').map(str::len).eq([2; 6]);
        require(is_dashed, HCN_E_INVALID_JSON, "the MAC is not dashed")?;
        let subnet = &self.find(Kind::Network, network)?["Ipams"][0]["Subnets"][0];
        let subnet: schema::Prefix = parse(&subnet["IpAddressPrefix"])?;
        let address = endpoint.ip_configurations[0].ip_address;
        let is_remote = endpoint.flags & 1 != 0;
        let fits = is_remote || subnet.contains(address);
        require(fits, HCN_E_INVALID_IP, "the address is outside the subnet")?;

        let host_ports = |endpoint: &Value| -> Vec<_> {
            let mappings = list(&endpoint["Policies"]).filter(|it| it["Type"] == "PortMapping");
            let key =
                |it: &Value| ["Protocol", "ExternalPort"].map(|key| it["Settings"][key].clone());
            mappings.map(key).collect()
        };
        let ports = host_ports(&document);
        for other in self.endpoints.values() {
            let is_free = other["IpConfigurations"][0]["IpAddress"] != address.to_string();
            require(
                is_free,
                HCN_E_ADDR_INVALID_OR_RESERVED,
                "the address is taken",
            )?;
            let is_free = !host_ports(other).iter().any(|port| ports.contains(port));
            require(is_free, HCN_E_PORT_ALREADY_EXISTS, "the host port is taken")?;
        }
        if !is_remote {
            self.accept_policies(address.to_string(), &document["Policies"])?;
        }
        Ok(self.insert(Kind::Endpoint, document))
    }

    /// An update replaces all of the endpoint's policies, and not only those of the types that it has.
    pub fn modify_endpoint(&mut self, id: &str, document: &Value) -> Result<(), Refusal> {
        parse::<schema::EndpointRequest>(document)?;
        let address = parse(&self.find(Kind::Endpoint, id)?["IpConfigurations"][0]["IpAddress"])?;
        let policies = &document["Settings"]["Policies"];
        self.accept_policies(address, policies)?;
        self.find(Kind::Endpoint, id)?["Policies"] = policies.clone();
        Ok(())
    }

    fn accept_policies(&mut self, address: String, policies: &Value) -> Result<(), Refusal> {
        Acls::read(policies).map_err(|why| (HCN_E_INVALID_JSON, why))?;
        let fits = (self.most_policies).is_none_or(|most| list(policies).count() <= most);
        require(fits, HCN_E_INVALID_POLICY, "there are too many policies")?;
        if let Some(history) = self.policy_history.get_mut(&address) {
            history.push(policies.clone());
        }
        Ok(())
    }

    pub fn create_balancer(&mut self, document: Value) -> Result<String, Refusal> {
        let balancer: schema::LoadBalancer = parse(&document)?;
        check_version(&balancer.schema_version)?;
        let backends = &balancer.host_compute_endpoints;
        require(
            !backends.is_empty(),
            HCN_E_INVALID_JSON,
            "it has no endpoint",
        )?;
        for id in backends {
            self.find(Kind::Endpoint, id)?;
        }
        let frontend = |it: &Value| {
            let mapping = &it["PortMappings"][0];
            json!([
                it["FrontendVIPs"],
                mapping["Protocol"],
                mapping["ExternalPort"]
            ])
        };
        let is_free = (self.balancers.values()).all(|it| frontend(it) != frontend(&document));
        require(is_free, HCN_E_PORT_ALREADY_EXISTS, "the frontend is taken")?;
        Ok(self.insert(Kind::Balancer, document))
    }

    /// Adds fields that the caller did not give, as Windows does.
    fn insert(&mut self, kind: Kind, mut document: Value) -> String {
        let id = format!("ABCDEF01-2345-6789-ABCD-{:012X}", self.next_serial());
        document["ID"] = json!(id);
        document["Health"] = json!({"LastErrorCode": 0});
        document["State"] = json!(1);
        self.objects(kind).insert(id.clone(), document);
        id
    }

    /// Load balancers keep the ids of endpoints that have gone.
    pub fn delete(&mut self, kind: Kind, id: &str) -> Result<(), Refusal> {
        self.find(kind, id)?;
        self.objects(kind).remove(id);
        if let Kind::Network = kind {
            let is_on_it = |it: &Value| it.as_str().is_some_and(|it| it.eq_ignore_ascii_case(id));
            (self.endpoints).retain(|_, it| !is_on_it(&it["HostComputeNetwork"]));
            let switch = self.adapters.iter().find(|it| it.index == VIRTUAL_INDEX);
            let mut all = self.adapters.iter();
            let physical = switch.and_then(|switch| all.find(|it| it.mac == switch.mac));
            if let Some(index) = physical
                .map(|it| it.index)
                .filter(|_| self.networks.is_empty())
            {
                self.move_address(VIRTUAL_INDEX, index);
                self.adapters.retain(|it| it.index != VIRTUAL_INDEX);
            }
        }
        Ok(())
    }

    pub fn modify_network(&mut self, id: &str, document: &Value) -> Result<(), Refusal> {
        let request: Request<schema::NetworkResource, schema::NetworkPolicies> = parse(document)?;
        let network = self.find(Kind::Network, id)?;
        let mut policies: Vec<_> = list(&network["Policies"]).cloned().collect();
        let key = |it: &Value| json!([it["Type"], it["Settings"]["DestinationPrefix"]]);
        for policy in list(&document["Settings"]["Policies"]) {
            match request.request_type {
                RequestType::Add => {
                    let is_new = policies.iter().all(|it| key(it) != key(policy));
                    require(is_new, HCN_E_POLICY_ALREADY_EXISTS, "the policy exists")?;
                    policies.push(policy.clone());
                }
                RequestType::Remove => {
                    require(
                        policies.contains(policy),
                        HCN_E_POLICY_NOT_FOUND,
                        "no such policy",
                    )?;
                    policies.retain(|it| it != policy);
                }
            }
        }
        network["Policies"] = policies.into();
        Ok(())
    }

    pub fn modify_namespace(&mut self, id: &str, document: &Value) -> Result<(), Refusal> {
        let request: Request<schema::NamespaceResource, schema::NamespaceEndpoint> =
            parse(document)?;
        self.find(Kind::Namespace, id)?;
        let endpoint = self.find(Kind::Endpoint, &request.settings.endpoint_id)?;
        let namespace = &mut endpoint["HostComputeNamespace"];
        match request.request_type {
            RequestType::Add => {
                require(
                    namespace.is_null(),
                    HCN_E_ENDPOINT_ALREADY_ATTACHED,
                    "it is attached",
                )?;
                *namespace = json!(id);
            }
            RequestType::Remove => {
                require(
                    namespace == id,
                    ELEMENT_NOT_FOUND,
                    "it is not in the namespace",
                )?;
                *namespace = Value::Null;
            }
        }
        Ok(())
    }
}
