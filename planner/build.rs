//! Sets `cfg(planner_only)`, under which the source of `ovnkube-rs` leaves out all that does I/O.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=planner_only");
    println!(r#"cargo::rustc-check-cfg=cfg(feature, values("internals"))"#);
}
