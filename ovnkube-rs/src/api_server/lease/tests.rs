use futures::FutureExt;

use super::*;

#[test]
fn a_term_is_valid_only_before_its_latest_deadline() {
    let (term, extend, _requests) = Term::until(Instant::now());
    assert!(!term.is_valid());
    extend.send_replace(Instant::now() + Duration::from_secs(3600));
    assert!(term.is_valid());
}

#[test]
fn a_term_is_confirmed_by_a_renewal_and_never_once_it_is_lost() {
    let (term, _extend, mut requests) = Term::until(Instant::now());
    let [mut first, mut second] = [(); 2].map(|()| term.confirm().boxed());
    assert_eq!((&mut first).now_or_never(), None);
    requests.try_recv().unwrap().send(()).unwrap();
    assert_eq!(first.now_or_never(), Some(()));

    drop(requests);
    assert_eq!((&mut second).now_or_never(), None);
    assert_eq!(term.confirm().now_or_never(), None);
}

#[test]
fn an_uncontested_term_needs_no_renewal() {
    assert!(Term::UNCONTESTED.is_valid());
    assert_eq!(Term::UNCONTESTED.confirm().now_or_never(), Some(()));
}

#[test]
fn the_leases_have_go_ovnkubes_names() {
    assert_eq!(name(None), "ovn-kubernetes-master");
    assert_eq!(name(Some(&"east".into())), "ovn-kubernetes-master-east");
}
