//! What is read from the northbound database, with a real ovsdb-server.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::*;
use crate::features::OVERLAY_ADDRESS;
use crate::fixtures::{TestDatabase, patiently};
use crate::objects::ObjectKey;
use crate::ovn::tables::{Router, Switch, SwitchPort};
use crate::report::Report;

async fn loaded(database: &TestDatabase) -> Northbound {
    let mut northbound = Northbound::new(&KIND, &database.config("").northbound, "test").unwrap();
    northbound.load().await.unwrap();
    northbound
}

fn default_network() -> Arc<Network> {
    Arc::new(Network::default_of(&Config::for_test("")))
}

#[tokio::test]
async fn networks_whose_ranges_overlap_count_their_addresses_apart() {
    let database = TestDatabase::start().await;
    database.nbctl(
        r#"ls-add blue_node0
         lsp-add blue_node0 blue_a_p
         lsp-set-addresses blue_a_p 0a:58:0a:00:00:03~10.0.0.3
         set Logical_Switch_Port blue_a_p external_ids:"k8s.ovn.org/network"=blue
         create Address_Set name=b addresses=10.0.0.4 external_ids:"k8s.ovn.org/owner-controller"=blue-network-controller
         create Address_Set name=d addresses=10.0.0.5 external_ids:"k8s.ovn.org/owner-controller"=default-network-controller"#,
    );
    let northbound = loaded(&database).await;
    let ports = northbound.ports(&default_network());
    let addresses = ["10.0.0.3", "10.0.0.4", "10.0.0.5"].map(ip);
    assert_eq!(
        addresses.map(|it| ports.holds_address_on(&"blue".into(), it)),
        [true, true, false]
    );
    assert_eq!(
        addresses.map(|it| ports.holds_address(it)),
        [false, false, true]
    );
    assert!(ports.port(&ObjectKey::new("a", "p")).is_none());
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[tokio::test]
async fn a_port_gives_its_addresses_and_its_pods_uid() {
    let database = TestDatabase::start().await;
    database.nbctl(
        "ls-add node0
         lsp-add node0 a_new
         lsp-set-addresses a_new 0a:58:0a:00:00:03~10.0.0.3~fd01::3
         lsp-set-options a_new iface-id-ver=uid
         lsp-add node0 a_old
         lsp-set-addresses a_old 02:00:00:00:00:04~10.0.0.4
         lsp-add node0 a_dynamic
         lsp-set-addresses a_dynamic dynamic
         lsp-add node0 int-node0
         lsp-set-addresses int-node0 0a:58:0a:00:00:05~10.0.0.5",
    );
    let northbound = loaded(&database).await;
    let ports = northbound.ports(&default_network());
    let port = |name| {
        let port = ports.port(&ObjectKey::new("a", name))?;
        Some(format!(
            "{:?} {} {:?}",
            port.pod_uid, port.addresses.mac, port.addresses.ips
        ))
    };
    assert_eq!(
        port("new").unwrap(),
        r#"Some("uid") 0a:58:0a:00:00:03 [10.0.0.3, fd01::3]"#
    );
    assert_eq!(port("old").unwrap(), "None 02:00:00:00:00:04 [10.0.0.4]");
    assert_eq!([port("dynamic"), port("absent")], [None, None]);
    assert_eq!(
        ports.reserved_address(&OVERLAY_ADDRESS, "node0"),
        Some(ip("10.0.0.5"))
    );
    assert_eq!(ports.reserved_address(&OVERLAY_ADDRESS, "node1"), None);
}

#[tokio::test]
async fn an_address_is_released_when_its_last_port_or_set_lets_go() {
    let mut database = TestDatabase::start().await;
    database.nbctl(
        "ls-add node0
         lsp-add node0 a_p
         lsp-set-addresses a_p 0a:58:0a:00:00:03~10.0.0.3~fd01::3
         create Address_Set name=peers addresses=10.0.0.3,10.0.0.4",
    );
    let mut northbound = loaded(&database).await;
    assert!(northbound.take_released().is_empty());
    let mut until_unmentioned = async |address| {
        assert!(
            northbound
                .ports(&default_network())
                .holds_address(ip(address))
        );
        while northbound
            .ports(&default_network())
            .holds_address(ip(address))
        {
            patiently(northbound.follow()).await;
        }
        assert_eq!(northbound.take_released(), [(None, ip(address))]);
    };
    database.nbctl("lsp-del a_p");
    until_unmentioned("fd01::3").await;
    database.nbctl("remove Address_Set peers addresses 10.0.0.3");
    until_unmentioned("10.0.0.3").await;
    database.servers.replace_nb(None).unwrap();
    until_unmentioned("10.0.0.4").await;
}

/// Rows as Go ovnkube writes them, beside others that resemble them. Those with no name bear one
/// in `external_ids:case`.
const MIXED_ROWS: &str = r#"
    ls-add node0
    lsp-add node0 k8s-node0
    lsp-add node0 stor-node0
    lsp-set-type stor-node0 router
    lsp-add node0 a_pod
    set Logical_Switch_Port a_pod external_ids:pod=true
    lsp-add node0 int-node0
    lsp-set-addresses int-node0 0a:58:0a:00:00:03
    lsp-add node0 int-theirs
    lsp-set-addresses int-theirs 02:00:00:00:00:03
    lsp-add node0 stor-theirs
    lsp-add node0 vm_theirs
    ls-add transit_switch
    ls-add theirs
    ls-add ext_theirs
    lr-add ovn_cluster_router
    lrp-add ovn_cluster_router rtoj-ovn_cluster_router 0a:58:64:40:00:01 100.64.0.1/16
    lrp-add ovn_cluster_router to-theirs 02:00:00:00:00:01 192.0.2.1/24
    lr-add GR_theirs
    create Logical_Router name=GR_node0 external_ids:physical_ip=172.18.0.10 ports=@e nat=@n1,@n2 static_routes=@r1,@r2,@r3,@r4,@r5
    --id=@e create Logical_Router_Port name=rtoe-GR_node0 mac="02:00:00:00:00:0a" networks=172.18.0.10/16
    --id=@n1 create NAT type=snat logical_ip=10.0.0.0/24 external_ip=172.18.0.10 external_ids:case=snat
    --id=@n2 create NAT type=snat logical_ip=10.0.0.0/24 external_ip=172.18.0.99 external_ids:case=snat-theirs
    --id=@r1 create Logical_Router_Static_Route ip_prefix=10.0.0.0/16 nexthop=100.64.0.1 external_ids:case=to-pods
    --id=@r2 create Logical_Router_Static_Route ip_prefix=10.0.0.0/24 nexthop=10.0.0.2 policy=src-ip external_ids:case=to-host
    --id=@r3 create Logical_Router_Static_Route ip_prefix=0.0.0.0/0 nexthop=172.18.0.1 output_port=rtoe-GR_node0 external_ids:case=default
    --id=@r4 create Logical_Router_Static_Route ip_prefix=198.51.100.0/24 nexthop=172.18.0.1 output_port=rtoe-GR_node0 external_ids:case=route-theirs
    --id=@r5 create Logical_Router_Static_Route ip_prefix=10.0.0.0/24 nexthop=10.0.0.9 policy=src-ip external_ids:case=source-route-theirs
    create Address_Set name=tagged external_ids:"k8s.ovn.org/id"="default-network-controller:Namespace:a"
    create Address_Set name=tagged_blue external_ids:"k8s.ovn.org/id"="blue-network-controller:Namespace:a"
    create Address_Set name=tagged_theirs external_ids:"k8s.ovn.org/id"="another-program:Namespace:a"
    create Load_Balancer name=service external_ids:"k8s.ovn.org/kind"=Service external_ids:"k8s.ovn.org/owner"=a/s
    create Load_Balancer name=balancer-theirs external_ids:"k8s.ovn.org/kind"=Service
"#;

#[tokio::test]
async fn go_ovnkubes_rows_are_ours_and_those_that_resemble_them_are_not() {
    let database = TestDatabase::start().await;
    database.nbctl(MIXED_ROWS);
    let northbound = loaded(&database).await;
    let actual = northbound.reconciler.actual();
    let mut ours = BTreeSet::new();
    for &table in NORTHBOUND {
        let holder = match table == SwitchPort::TABLE {
            true => Switch::TABLE.key("node0"),
            false => Router::TABLE.key("GR_node0"),
        };
        for (_, record) in actual.records(table) {
            if ownership::is_ours(actual, table, record, Some(&holder)) {
                let case = table.entry(record, "external_ids", "case");
                ours.insert(case.or(table.text(record, "name")).unwrap());
            }
        }
    }
    let expected = "node0 stor-node0 a_pod int-node0 transit_switch rtoj-ovn_cluster_router GR_node0 \
                    rtoe-GR_node0 snat to-pods to-host default tagged tagged_blue service";
    assert_eq!(ours, expected.split_whitespace().collect());
}

async fn refusal(database: &TestDatabase, flags: &str) -> Option<String> {
    let config = database.config(flags);
    let mut northbound = Northbound::new(&KIND, &config.northbound, "test").unwrap();
    patiently(northbound.load()).await.unwrap();
    let features = northbound.unsupported_features(&Cluster::default(), &config);
    let take_over_check = patiently(northbound.check_take_over(&config)).await;
    let checked = take_over_check.and_then(|()| Ok(Unsupported::check(features)?));
    checked.err().map(|error| Report(&error).to_string())
}

#[tokio::test]
async fn a_feature_in_use_is_refused_by_name_but_one_that_is_only_switched_on_is_not() {
    let database = TestDatabase::start().await;
    database.nbctl(
        r#"--id=@p create Logical_Router_Policy priority=102 match=ip action=allow external_ids:"k8s.ovn.org/owner-type"=EgressIP
           create Logical_Router name=r policies=@p
           --id=@a create ACL direction=to-lport priority=1 match=ip action=drop external_ids:"k8s.ovn.org/owner-type"=NetworkPolicy
           create Logical_Switch name=s acls=@a external_ids:"k8s.ovn.org/network"=default"#,
    );
    assert_eq!(refusal(&database, "").await, None);

    database.nbctl(
        r#"--id=@p create Logical_Router_Policy priority=100 match=ip action=allow external_ids:"k8s.ovn.org/owner-type"=EgressIP
           add Logical_Router r policies @p
           --id=@a create ACL name=wall direction=to-lport priority=1 match=ip action=drop external_ids:"k8s.ovn.org/owner-type"=EgressFirewall
           create Logical_Switch name=blue acls=@a external_ids:"k8s.ovn.org/network"=blue"#,
    );
    let message = refusal(&database, "").await.unwrap();
    for part in [
        r#"EgressFirewall (ACL "wall")"#,
        "EgressIP (Logical_Router_Policy ",
        r#"secondary networks (Logical_Switch "blue"): give --enable-multi-network"#,
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[tokio::test]
async fn a_database_that_is_in_use_serves_only_its_own_zone() {
    let database = TestDatabase::start().await;
    let east = "--init-ovnkube-controller=c --enable-interconnect --zone=east";
    let assert_refused = async |flags, text| {
        let message = refusal(&database, flags).await.unwrap();
        assert!(message.contains(text), "{message}");
    };
    database.nbctl("set NB_Global . name=west");
    assert_eq!(refusal(&database, east).await, None, "it is empty");

    database.nbctl("lr-add ovn_cluster_router");
    assert_eq!(
        refusal(&database, "").await,
        None,
        "it is central, whatever its name"
    );
    assert_refused(east, "belongs to zone global, and this is zone east").await;

    database.nbctl("ls-add transit_switch");
    assert_refused("", "belongs to zone west, and this is zone global").await;
    assert_eq!(
        refusal(&database, &east.replace("east", "west")).await,
        None
    );
}

#[tokio::test]
async fn a_database_serves_the_cluster_that_it_names_or_else_one_that_it_fits() {
    use crate::fixtures::objects::{annotated, node, pod};
    use crate::objects::annotations::{CHASSIS_ID, NODE_SUBNETS};
    use crate::objects::cluster::ClusterChange;
    use crate::ovn::connection::ClusterRecord;

    let database = TestDatabase::start().await;
    // The override that the refusal offers.
    let offer = async |flags: &str, objects: &[serde_json::Value]| {
        let mut cluster = Cluster::default();
        for object in objects {
            cluster.apply(ClusterChange::applied(object).unwrap().unwrap());
        }
        let mut northbound = loaded(&database).await;
        northbound.set_cluster(ClusterRecord::new("b".into(), &database.config(flags)));
        let refusal = northbound.check_cluster(&cluster).err()?.to_string();
        Some(refusal.rsplit_once("--reassign-database=")?.1.to_owned())
    };
    assert_eq!(offer("", &[]).await, None, "it is empty");

    database.nbctl(
        "lr-add ovn_cluster_router
         lrp-add ovn_cluster_router rtos-node0 0a:58:0a:00:00:01 10.0.0.1/24
         ls-add node0
         lsp-add node0 a_p
         lsp-set-options a_p iface-id-ver=a/p",
    );
    let ours = || annotated(node(0), NODE_SUBNETS, r#"{"default":["10.0.0.0/24"]}"#);
    assert_eq!(offer("", &[]).await.unwrap(), "unknown:b");
    assert_eq!(offer("", &[node(0)]).await.unwrap(), "unknown:b");
    assert_eq!(offer("", &[ours()]).await, None);
    assert_eq!(offer("--reassign-database=unknown:b", &[]).await, None);

    database.nbctl("lrp-set-gateway-chassis rtos-node0 chassis0");
    let twin = || annotated(ours(), CHASSIS_ID, "another");
    assert_eq!(offer("", &[node(0)]).await, None);
    assert_eq!(offer("", &[twin()]).await.unwrap(), "unknown:b");
    assert_eq!(offer("", &[twin(), pod("a/p", "node0")]).await, None);

    database.nbctl(r#"set NB_Global . external_ids:"k8s.ovn.org/cluster-id"=a"#);
    let others = "--reassign-database=unknown:b,a:c,c:b";
    assert_eq!(offer(others, &[ours()]).await.unwrap(), "a:b");
    assert_eq!(offer("--reassign-database=a:b", &[]).await, None);
    database.nbctl(r#"set NB_Global . external_ids:"k8s.ovn.org/cluster-id"=b"#);
    assert_eq!(offer("", &[]).await, None);
}
