use super::*;

/// A chassis with the tunnel address 192.0.2.`host`. Each `serial` gives it another UUID.
fn chassis(name: &'static str, host: u8, serial: u8) -> RegisteredChassis<'static> {
    let uuid = format!("00000000-0000-0000-0000-00000000{host:02x}{serial:02x}");
    RegisteredChassis {
        uuid: uuid.parse().unwrap(),
        name,
        addresses: vec![IpAddr::from([192, 0, 2, host])],
        ..RegisteredChassis::default()
    }
}

fn marked(
    mut chassis: RegisteredChassis<'static>,
    node: &'static str,
) -> RegisteredChassis<'static> {
    chassis.mark = Some(node);
    chassis
}

fn nodes(nodes: &[(&str, Option<&str>, u8)]) -> Nodes {
    let entry = |&(name, id, host): &(&str, Option<&str>, u8)| {
        let node = NodeChassis {
            id: id.map(SmolStr::from),
            addresses: vec![IpAddr::from([192, 0, 2, host])],
            gateway_router: None,
        };
        (SmolStr::from(name), node)
    };
    nodes.iter().map(entry).collect()
}

fn actions(
    cleanup: &mut ChassisCleanup,
    registered: &[RegisteredChassis<'static>],
    nodes: &Nodes,
    now: Instant,
) -> Vec<String> {
    let describe = |(chassis, action): (RegisteredChassis, Action)| match action {
        Action::Mark(node) => format!("mark {} {node}", chassis.name),
        Action::Remove(_) => format!("remove {}", chassis.name),
    };
    let decided = cleanup.decide(registered.iter().cloned(), nodes, now);
    decided.into_iter().map(describe).collect()
}

#[test]
fn only_a_marked_chassis_that_its_node_has_left_is_removed() {
    let registered = [
        chassis("new", 1, 0),
        marked(chassis("settled", 2, 0), "b"),
        marked(chassis("departed", 3, 0), "gone"),
        marked(chassis("replaced", 4, 0), "d"),
        marked(chassis("unannotated", 5, 0), "e"),
        marked(chassis("renamed", 6, 0), "gone"),
        chassis("early", 7, 0),
        chassis("theirs", 8, 0),
    ];
    let nodes = nodes(&[
        ("a", Some("new"), 1),
        ("b", Some("settled"), 2),
        ("d", Some("other"), 4),
        ("e", None, 5),
        ("f", Some("renamed"), 6),
        ("g", None, 7),
        ("h", Some("absent"), 8),
    ]);
    let (mut cleanup, start) = (ChassisCleanup::default(), Instant::now());
    // The rows stay the same in later rounds, as they would if the transaction were lost.
    for now in [start, start + ANNOTATION_GRACE, start + RETRY_AFTER * 2] {
        assert_eq!(
            actions(&mut cleanup, &registered, &nodes, now),
            [
                "mark new a",
                "remove departed",
                "remove replaced",
                "mark renamed f"
            ]
        );
    }
}

#[test]
fn a_chassis_that_outlives_its_node_is_marked_again_and_removed_later() {
    let (mut cleanup, start, none) = (ChassisCleanup::default(), Instant::now(), nodes(&[]));
    let mut step = |row, now| actions(&mut cleanup, &[row], &none, now);
    assert_eq!(step(marked(chassis("c", 1, 0), "a"), start), ["remove c"]);
    assert_eq!(step(chassis("c", 1, 1), start), ["mark c a"]);
    let again = marked(chassis("c", 1, 1), "a");
    assert_eq!(step(again.clone(), start + RETRY_AFTER / 2), [""; 0]);
    assert_eq!(step(again, start + RETRY_AFTER), ["remove c"]);
    assert_eq!(cleanup.next_deadline(), Some(start + RETRY_AFTER * 2));
    actions(&mut cleanup, &[], &none, start + RETRY_AFTER * 2);
    assert_eq!(cleanup.next_deadline(), None);
}

#[test]
fn an_agents_chassis_at_a_nodes_address_goes_unless_an_annotation_names_it_in_time() {
    let mut unmarked = chassis("c", 1, 0);
    unmarked.has_our_mapping = true;
    let registered = [unmarked];
    for (id, outcome) in [("other", "remove c"), ("c", "mark c a")] {
        let (mut cleanup, start) = (ChassisCleanup::default(), Instant::now());
        let before = nodes(&[("a", Some("other"), 1)]);
        assert_eq!(actions(&mut cleanup, &registered, &before, start), [""; 0]);
        let end = cleanup.next_deadline().unwrap();
        assert_eq!(end, start + ANNOTATION_GRACE);
        let after = nodes(&[("a", Some(id), 1)]);
        assert_eq!(actions(&mut cleanup, &registered, &after, end), [outcome]);
    }
}
