//! Mutual TLS with certificates from `ovs-pki`.

use std::fs;

use ovnkube_ovsdb::{Client, Endpoint, Error, Options, Tls};

use crate::owner::SessionOwner;
use crate::server::{OvsdbServer, SCHEMA, Sandbox, new_items, patiently};

const CA: &str = "pki/switchca/cacert.pem";
const OTHER_CA: &str = "pki/controllerca/cacert.pem";

struct TestPki {
    pki: Sandbox,
}

impl TestPki {
    fn new() -> Self {
        let pki = Sandbox::new();
        let directory = format!("--dir={}", pki.path("pki"));
        let ovs_pki = ["ovs-pki", &directory, "--log=pki.log", "--batch"];
        for words in [
            &["init"][..],
            &["req+sign", "db", "switch"],
            &["--unique", "req+sign", "nb.example", "switch"],
            &["req+sign", "stranger", "controller"],
        ] {
            pki.run(&[&ovs_pki, words].concat());
        }
        Self { pki }
    }

    fn files(&self, name: &str, ca: &str) -> Tls {
        let file = |kind| self.pki.path(&format!("{name}-{kind}.pem"));
        Tls::new(file("privkey"), file("cert"), self.pki.path(ca))
    }

    async fn serve(&self, name: &str) -> (OvsdbServer, Endpoint) {
        let files = self.files(name, CA);
        let flags = [
            "--remote=pssl:0:127.0.0.1",
            &format!("--private-key={}", files.private_key.display()),
            &format!("--certificate={}", files.certificate.display()),
            &format!("--ca-cert={}", files.ca_certificate.display()),
        ];
        let server = OvsdbServer::with(SCHEMA, &flags).await;
        let endpoint = Endpoint::Ssl("localhost".into(), server.port().await);
        (server, endpoint)
    }
}

fn options(tls: Tls) -> Options {
    let mut options = Options::default();
    options.tls = Some(tls);
    options
}

async fn reach(endpoint: &Endpoint, tls: Tls) -> Result<(), Error> {
    let (client, _) = Client::connect(endpoint, &options(tls)).await?;
    patiently(client.echo()).await
}

async fn assert_refused(endpoint: &Endpoint, tls: Tls, expected: &str) {
    let error = reach(endpoint, tls).await.unwrap_err();
    assert!(error.to_string().contains(expected), "{error}: {error:?}");
}

/// One test, because making the keys takes most of the time.
#[tokio::test]
async fn mutual_tls() {
    let pki = TestPki::new();
    let (server, endpoint) = pki.serve("db").await;
    names_are_checked_on_request(&pki, &endpoint).await;
    mistakes_are_explained(&pki, &endpoint).await;
    renewed_files_are_picked_up(&pki, &server, endpoint).await;
}

async fn names_are_checked_on_request(pki: &TestPki, endpoint: &Endpoint) {
    let expecting = |name: &str| {
        let mut tls = pki.files("db", CA);
        tls.server_name = Some(name.into());
        tls
    };
    reach(endpoint, pki.files("db", CA)).await.unwrap();
    reach(endpoint, expecting("db")).await.unwrap();
    for wrong in ["d", "db id", "localhost", ""] {
        assert_refused(endpoint, expecting(wrong), "certificate is for [\"db id:").await;
    }
    let (_server, endpoint) = pki.serve("nb.example").await;
    reach(&endpoint, expecting("NB.example")).await.unwrap();
    assert_refused(
        &endpoint,
        expecting("db"),
        "not for the expected name \"db\"",
    )
    .await;
}

async fn mistakes_are_explained(pki: &TestPki, endpoint: &Endpoint) {
    assert_refused(
        endpoint,
        pki.files("db", OTHER_CA),
        "not signed by the CA in",
    )
    .await;
    assert_refused(
        endpoint,
        pki.files("stranger", CA),
        "server refused the certificate",
    )
    .await;
    assert_refused(
        endpoint,
        pki.files("absent", CA),
        "cannot read the private key",
    )
    .await;
    assert_refused(
        endpoint,
        pki.files("db", "db-privkey.pem"),
        "holds no CA certificate",
    )
    .await;
    let mut mismatched = pki.files("db", CA);
    mismatched.private_key = pki.files("stranger", CA).private_key;
    assert_refused(endpoint, mismatched, "cannot use the key").await;

    let error = Client::connect(endpoint, &Options::default())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("needs a private key"), "{error}");
}

async fn renewed_files_are_picked_up(pki: &TestPki, server: &OvsdbServer, endpoint: Endpoint) {
    let live = pki.files("live", "live-ca.pem");
    let install = |from: Tls| {
        for (from, to) in [
            (from.private_key, &live.private_key),
            (from.certificate, &live.certificate),
            (from.ca_certificate, &live.ca_certificate),
        ] {
            // As an editor on Windows would save it.
            let text = fs::read_to_string(from).unwrap().replace('\n', "\r\n");
            fs::write(to, format!("\u{feff}{text}")).unwrap();
        }
    };
    install(pki.files("stranger", OTHER_CA));
    let mut owner = SessionOwner::new([endpoint], options(live.clone()));
    assert!(matches!(owner.disconnected().await, Error::Tls { .. }));
    install(pki.files("db", CA));
    owner.connected().await;
    // Large enough to fill the buffers of TLS and of the socket, both ways.
    owner
        .transact(new_items((0..500).map(|n| format!("{n:10000}"))))
        .await
        .unwrap();
    owner.assert_matches_server(server).await;
}
