//! PostgreSQL behind a real PgBouncer, with and without TLS.

use std::{
    env,
    fs::{self, Permissions},
    net::TcpStream,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Command,
};

use reqwest::Url;
use sotto_tests::{
    eventually,
    process::{Process, free_port},
    world::World,
};
use tempfile::TempDir;

struct PgBouncer {
    port: u16,
    folder: TempDir,
    _process: Process,
}

impl PgBouncer {
    /// With its defaults, but for `settings`. Its certificate is for `localhost`.
    async fn start(settings: &str) -> Self {
        let server: Url = env::var("TEST_POSTGRES_URL").unwrap().parse().unwrap();
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let ini = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_file = users\nclient_tls_cert_file = cert.pem\nclient_tls_key_file = key.pem\n{settings}\n",
            server.port().unwrap(),
        );
        let users = format!("{:?} {:?}\n", server.username(), server.password().unwrap());
        let (cert, key) = (certified.cert.pem(), certified.signing_key.serialize_pem());
        for (name, text) in [("pgbouncer.ini", ini), ("users", users), ("cert.pem", cert), ("key.pem", key)] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let mut command = Command::new("pgbouncer");
        command.env("PATH", env::var("PATH").unwrap() + ":/usr/sbin").current_dir(&folder).arg("pgbouncer.ini");
        if folder.path().metadata().unwrap().uid() == 0 {
            // It refuses to run as root.
            fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
            command.args(["--user", "nobody"]);
        }
        let mut process = Process::new(command, &folder.path().join("log"));
        process.start();
        eventually("PgBouncer", async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        Self { port, folder, _process: process }
    }

    fn before(&self, w: &mut World, host: &str, query: &str) {
        for (setting, direct) in
            [("database_url", w.sotto.ledger_url.clone()), ("key_store_url", w.sotto.key_store_url.clone())]
        {
            let mut url: Url = direct.parse().unwrap();
            url.set_host(Some(host)).unwrap();
            url.set_port(Some(self.port)).unwrap();
            url.set_query(Some(query));
            w.sotto.set(setting, url.as_str());
        }
    }
}

async fn stopped() -> World {
    let mut w = World::stopped_on(true, &[]).await;
    w.add_agent("a", "", &[]);
    w
}

#[tokio::test]
async fn session_mode_works_and_transaction_mode_is_named() {
    let mut w = stopped().await;
    let by_transaction = PgBouncer::start("pool_mode = transaction").await;
    by_transaction.before(&mut w, "127.0.0.1", "");
    for program in ["sotto", "sotto-crypto"] {
        assert!(w.sotto.refused(program, &["serve"]).contains("a pooler in transaction mode"));
    }
    let by_session = PgBouncer::start("").await;
    by_session.before(&mut w, "127.0.0.1", "");
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "pooled").await;
    w.sotto.restart().await;
    w.answered(&owner, &room, "again").await;
}

#[tokio::test]
async fn the_servers_certificate_is_checked_against_the_systems_roots() {
    let mut w = stopped().await;
    let server = PgBouncer::start("client_tls_sslmode = require").await;
    server.before(&mut w, "localhost", "sslmode=verify-full");
    assert!(w.sotto.refused("sotto", &["serve"]).contains("certificate"));
    for process in [&mut w.sotto.appservice, &mut w.sotto.sidecar] {
        process.command.env("SSL_CERT_FILE", server.folder.path().join("cert.pem"));
    }
    server.before(&mut w, "127.0.0.1", "sslrootcert=system");
    assert!(w.sotto.refused("sotto", &["serve"]).contains("certificate"), "it is for another name");
    server.before(&mut w, "localhost", "sslmode=verify-full&channel_binding=require");
    assert!(w.sotto.refused("sotto", &["serve"]).contains("cannot obey `channel_binding`"));
    server.before(&mut w, "localhost", "sslmode=verify-full");
    w.sotto.start().await;
}
