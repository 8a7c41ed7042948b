//! compose.yaml, running under a name of its own.

use std::process::{Command, Stdio};

use sotto_tests::{
    answers, eventually,
    process::{free_port, run_to_end},
};

pub struct Stack {
    project: String,
    ports: [u16; 2],
    compose: &'static [&'static str],
}

impl Stack {
    pub fn new() -> Self {
        let has_plugin = run_to_end(Command::new("docker").args(["compose", "version"]), "").status.success();
        let compose: &[&str] = if has_plugin { &["docker", "compose"] } else { &["docker-compose"] };
        Self {
            project: format!("sotto-proof-{:08x}", rand::random::<u32>()),
            ports: [free_port(), free_port()],
            compose,
        }
    }

    /// The client APIs of the two homeservers.
    pub fn urls(&self) -> [String; 2] {
        self.ports.map(|port| format!("http://127.0.0.1:{port}"))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.compose[0]);
        command.args(&self.compose[1..]).args(["--project-name", &self.project]).args(arguments);
        command.env("HOME_PORT", self.ports[0].to_string()).env("PARTNER_PORT", self.ports[1].to_string());
        command.env("SENDER_RATE_BURST", "100000").env("ROOM_RATE_BURST", "100000").env("COMPOSE_HTTP_TIMEOUT", "300");
        command
    }

    /// It may take as long as a build does.
    pub fn compose(&self, arguments: &[&str]) {
        let output = self.command(arguments).stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "compose {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Starts whatever is not running, and waits until it all works.
    pub async fn up(&self) {
        self.compose(&["up", "--detach"]);
        for url in self.urls() {
            eventually(&url, async || answers(&format!("{url}/_matrix/client/versions")).await).await;
        }
        for service in ["sotto-1", "sotto-2", "crypto-1", "crypto-2"] {
            self.is_healthy(service).await;
        }
    }

    pub async fn is_healthy(&self, service: &str) {
        let (program, container) =
            (if service.starts_with("sotto") { "sotto" } else { "sotto-crypto" }, self.container(service));
        let check = async || {
            run_to_end(Command::new("docker").args(["exec", &container, program, "health", "--dir", "/data"]), "")
                .status
                .success()
        };
        eventually(&format!("{service} to be healthy"), check).await;
    }

    pub fn container(&self, service: &str) -> String {
        self.find(&["ps", "--all"], &["oneoff=False", &format!("service={service}")])
    }

    /// `docker ACTION CONTAINER`, for a service.
    pub fn on(&self, service: &str, action: &[&str]) -> String {
        docker(&[action, &[&self.container(service)]].concat())
    }

    pub fn exec(&self, service: &str, command: &[&str]) -> String {
        docker(&[&["exec", &self.container(service)], command].concat())
    }

    pub fn cut(&self, service: &str, network: &str) {
        self.on(service, &["network", "disconnect", &self.network(network)]);
    }

    pub fn heal(&self, service: &str, network: &str, alias: &str) {
        self.on(service, &["network", "connect", "--alias", alias, &self.network(network)]);
    }

    fn network(&self, name: &str) -> String {
        self.find(&["network", "ls"], &[&format!("network={name}")])
    }

    fn find(&self, list: &[&str], labels: &[&str]) -> String {
        let project = format!("project={}", self.project);
        let filters: Vec<_> = labels
            .iter()
            .chain([&&*project])
            .map(|label| format!("--filter=label=com.docker.compose.{label}"))
            .collect();
        docker(&[list, &["--quiet"], &Vec::from_iter(filters.iter().map(String::as_str))].concat()).trim().into()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self
                .command(&[
                    "logs",
                    "--no-color",
                    "--tail",
                    "40",
                    "sotto-1",
                    "sotto-2",
                    "crypto-1",
                    "crypto-2",
                    "proxy",
                    "partner",
                ])
                .status();
        }
        let _ = self.command(&["down", "--volumes", "--timeout", "1", "--rmi", "local"]).output();
    }
}

/// Returns its standard output.
fn docker(arguments: &[&str]) -> String {
    let output = run_to_end(Command::new("docker").args(arguments), "");
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
