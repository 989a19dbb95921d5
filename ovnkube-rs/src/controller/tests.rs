use super::*;

#[test]
fn only_a_zone_named_after_the_controllers_own_node_needs_no_lease() {
    let zone = "--enable-interconnect --init-ovnkube-controller=n1";
    for (flags, expected) in [
        (format!("{zone} --init-node=n1 --zone=n1"), true),
        (format!("{zone} --init-node=n1 --zone=east"), false),
        (format!("{zone} --zone=n1"), false),
        ("--init-master=global --init-node=global".to_owned(), false),
    ] {
        assert_eq!(
            is_uncontested(&Config::for_test(&flags)),
            expected,
            "{flags}"
        );
    }
}
