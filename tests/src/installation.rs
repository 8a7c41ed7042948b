//! Sotto as an operator has it: a folder, two programs and their command line.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor, Row};
use tokio::task::spawn_blocking;

use crate::{
    eventually,
    process::{Process, free_port, run_to_end},
    schemas,
    synapse::SERVER_NAME,
    until,
};

pub const DELEGATION: &str = "fgentic.delegation.v1";
pub const INTAKE: &str = "fgentic.encrypted_intake.v1";
pub const IDENTITY: &str = "fgentic.identity.v1";
pub const TRANSACTION: &str = "fgentic.appservice_transaction.v1";

/// A program that was built beside the running test or demo, or installed in `TEST_PROGRAMS`.
pub fn program(name: &str) -> Command {
    if let Some(installed) = env::var_os("TEST_PROGRAMS") {
        return Command::new(Path::new(&installed).join(name));
    }
    let running = env::current_exe().unwrap();
    let built = running.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    Command::new(built.unwrap_or_else(|| panic!("{name} is not built; tests/run builds it")))
}

pub struct Installation {
    pub dir: PathBuf,
    pub url: String,
    pub metrics_url: String,
    pub appservice: Process,
    pub sidecar: Process,
    pub ledger_url: String,
    pub key_store_url: String,
}

impl Installation {
    /// Runs `sotto init` in `parent`, with `more` arguments.
    pub fn init(parent: &Path, homeserver: &str, more: &[&str]) -> Self {
        let dir = parent.join("sotto");
        let [listen, metrics] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let serve = |name: &str| {
            let mut command = program(name);
            command.args(["serve", "--supervised", "--dir"]).arg(&dir);
            Process::new(command, &parent.join(format!("{name}.log")))
        };
        let url = |option: &str, file: &str| match more.iter().position(|argument| *argument == option) {
            Some(place) => more[place + 1].into(),
            None => format!("sqlite:{}", dir.join(file).display()),
        };
        let installation = Self {
            url: format!("http://{listen}"),
            metrics_url: format!("http://{metrics}/metrics"),
            appservice: serve("sotto"),
            sidecar: serve("sotto-crypto"),
            ledger_url: url("--database-url", "app/ledger.sqlite"),
            key_store_url: url("--key-store-url", "crypto/store/keys.sqlite"),
            dir,
        };
        let mut init = vec!["init", "--homeserver", homeserver];
        if !more.contains(&"--server-name") {
            init.extend(["--server-name", SERVER_NAME]);
        }
        init.extend(["--listen", &listen, "--metrics-listen", &metrics].iter().chain(more));

        installation.run("sotto", &init);
        installation
    }

    /// Runs a command on this installation, and returns what it printed.
    pub fn run(&self, name: &str, arguments: &[&str]) -> String {
        let output = self.output(name, arguments);
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{name} {arguments:?}: {printed}{}", String::from_utf8_lossy(&output.stderr));
        printed
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.output("sotto", &[arguments, &["--json"]].concat()).stdout).unwrap()
    }

    /// Edits a file of the installation, and returns what it held.
    pub fn edit(&self, file: &str, change: impl FnOnce(&str) -> String) -> String {
        let before = fs::read_to_string(self.dir.join(file)).unwrap();
        fs::write(self.dir.join(file), change(&before)).unwrap();
        before
    }

    /// Runs a command that must fail, and returns its error.
    pub fn refused(&self, name: &str, arguments: &[&str]) -> String {
        let output = self.output(name, arguments);
        assert!(!output.status.success(), "{name} {arguments:?} succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Overrides a setting of both programs, from their next start.
    pub fn set(&mut self, key: &str, value: &str) {
        for process in [&mut self.appservice, &mut self.sidecar] {
            process.command.env(format!("SOTTO_{}", key.to_uppercase()), value);
        }
    }

    /// Adds lines to the end of sotto.toml, which is the table of the agent that was added last.
    pub fn append_settings(&self, lines: &str) {
        self.edit("app/sotto.toml", |settings| format!("{settings}{lines}\n"));
    }

    /// Starts another appservice on this ledger and sidecar, from a folder of its own. Returns it and its address.
    pub async fn replica(&self) -> (Process, String) {
        let (dir, listen) = (self.copy_of("app"), format!("127.0.0.1:{}", free_port()));
        let mut command = program("sotto");
        command.args(["serve", "--supervised", "--dir"]).arg(&dir).envs(self.overrides());
        if !self.overrides().any(|(key, _)| key == "SOTTO_SIDECAR") {
            command.env("SOTTO_SIDECAR", self.dir.join("run/crypto.sock"));
        }
        command.env("SOTTO_LISTEN", &listen);
        command.env("SOTTO_METRICS_LISTEN", format!("127.0.0.1:{}", free_port()));
        let mut replica = Process::new(command, &dir.with_extension("log"));
        replica.start();
        replica.serving(&format!("http://{listen}/readyz")).await;
        (replica, format!("http://{listen}"))
    }

    /// Puts the link on mutual TLS, and returns a second sidecar for the same key store. Nothing is started.
    pub fn second_sidecar(&mut self) -> Process {
        self.run("sotto", &["certificates"]);
        self.run("sotto-crypto", &["keygen"]);
        let [first, second] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        self.set("sidecar", &format!("https://{first}, https://{second}"));
        self.set("grpc_listen", &first);
        let (dir, mut command) = (self.copy_of("crypto"), program("sotto-crypto"));
        command
            .args(["serve", "--supervised", "--dir"])
            .arg(&dir)
            .envs(self.overrides())
            .env("SOTTO_GRPC_LISTEN", second);
        Process::new(command, &dir.with_extension("log"))
    }

    /// A new installation folder that has only the files of one program's folder.
    pub fn copy_of(&self, folder: &str) -> PathBuf {
        let dir = self.dir.with_file_name(format!("second-{folder}"));
        fs::create_dir_all(dir.join(folder)).unwrap();
        for file in fs::read_dir(self.dir.join(folder)).unwrap().flatten().filter(|entry| entry.path().is_file()) {
            fs::copy(file.path(), dir.join(folder).join(file.file_name())).unwrap();
        }
        dir
    }

    fn overrides(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.appservice.command.get_envs().filter_map(|(key, value)| Some((key, value?)))
    }

    /// Starts whichever program is down, and waits until both are ready.
    pub async fn start(&mut self) {
        self.sidecar.start();
        self.appservice.start();
        self.appservice.serving(&format!("{}/readyz", self.url)).await;
    }

    /// Restarts the program that has these fail points, so that it stops at them in this life and no later one.
    pub async fn arm(&mut self, fail_points: &str) {
        let is_sidecars = ["room_key", "seal"].iter().any(|start| fail_points.starts_with(start));
        if is_sidecars { &mut self.sidecar } else { &mut self.appservice }.kill();
        self.set("fail_points", fail_points);
        self.start().await;
        self.set("fail_points", "");
    }

    pub fn kill(&mut self) {
        self.appservice.kill();
        self.sidecar.kill();
    }

    pub async fn restart(&mut self) {
        self.kill();
        self.start().await;
    }

    /// Each is checked against its JSON Schema.
    pub fn audit(&self, schema: &str) -> Vec<Value> {
        let output = if schema == IDENTITY { &self.sidecar } else { &self.appservice }.output();
        let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|record| record["audit_schema"] == schema)
            .inspect(|record| assert_eq!(schemas::check(schema, record), Ok(()), "{record}"))
            .collect()
    }

    /// Waits for the audit record of `event`.
    pub async fn audited(&self, schema: &str, event: &str) -> Value {
        let find = async || self.audit(schema).into_iter().find(|record| record["matrix_event_id"] == event);
        until(&format!("a {schema} record of {event}"), find).await
    }

    /// The rows of a statement on the ledger, whose columns are all text.
    pub async fn ledger(&self, statement: &str) -> Vec<Vec<String>> {
        query(&self.ledger_url, statement).await
    }

    /// The same on the key store.
    pub async fn key_store(&self, statement: &str) -> Vec<Vec<String>> {
        query(&self.key_store_url, statement).await
    }

    /// Stops the sidecar, and destroys all that it has but its settings.
    pub async fn lose_keys(&mut self) {
        self.sidecar.kill();
        if self.key_store_url.starts_with("postgres") {
            self.key_store("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
        }
        let (folder, settings) = (self.dir.join("crypto"), self.dir.join("crypto/sotto-crypto.toml"));
        let kept = fs::read(&settings).unwrap();
        fs::remove_dir_all(&folder)
            .and_then(|()| fs::create_dir(&folder))
            .and_then(|()| fs::write(settings, kept))
            .unwrap();
    }

    /// Waits until what `sotto explain` says of the event meets `condition`.
    pub async fn explains(&self, event: &str, what: &str, condition: impl Fn(&Value) -> bool) {
        let holds = async || {
            let mut explain = self.command("sotto", &["explain", event, "--json"]);
            let output = spawn_blocking(move || run_to_end(&mut explain, "")).await.unwrap();
            condition(&serde_json::from_slice(&output.stdout).unwrap_or_default())
        };
        eventually(&format!("{event} to be {what}"), holds).await;
    }

    pub async fn job_reaches(&self, event: &str, state: &str) {
        self.explains(event, state, |found| found["jobs"][0]["state"] == state).await;
    }

    /// Waits until an attempt at the event's job has failed.
    pub async fn job_is_postponed(&self, event: &str) {
        self.explains(event, "postponed", |found| found["jobs"][0]["setback"].is_string()).await;
    }

    /// `end` is a state, or a reason.
    pub async fn envelope_reaches(&self, event: &str, end: &str) {
        let has_reached =
            |found: &Value| ["envelope_state", "envelope_reason"].iter().any(|key| found["event"][key] == end);
        self.explains(event, end, has_reached).await;
    }

    /// Waits until an attempt has failed to open the event.
    pub async fn lacks_the_key_of(&self, event: &str) {
        self.explains(event, "keyless", |found| found["event"]["attempts"].as_i64() > Some(0)).await;
    }

    pub fn output(&self, name: &str, arguments: &[&str]) -> Output {
        self.feed(name, arguments, "")
    }

    /// Runs a command with `input` on its standard input.
    pub fn feed(&self, name: &str, arguments: &[&str], input: &str) -> Output {
        run_to_end(&mut self.command(name, arguments), input)
    }

    /// A command on this installation, under its overrides.
    pub fn command(&self, name: &str, arguments: &[&str]) -> Command {
        self.command_in(&self.dir, name, arguments)
    }

    /// The same, in another folder.
    pub fn command_in(&self, dir: &Path, name: &str, arguments: &[&str]) -> Command {
        let mut command = program(name);
        command.args(arguments).arg("--dir").arg(dir).envs(self.overrides());
        command
    }
}

pub async fn query(database_url: &str, statement: &str) -> Vec<Vec<String>> {
    sqlx::any::install_default_drivers();
    // A second connection that may write would checkpoint the program's log when it closes.
    let is_look = database_url.starts_with("sqlite") && statement.starts_with("SELECT");
    let mut connection =
        AnyConnection::connect(&format!("{database_url}{}", if is_look { "?mode=ro" } else { "" })).await.unwrap();
    let rows = connection.fetch_all(AssertSqlSafe(statement)).await.unwrap();
    connection.close().await.unwrap();
    let text = |row: &sqlx::any::AnyRow, column| row.get::<Option<String>, _>(column).unwrap_or_else(|| "NULL".into());
    rows.iter().map(|row| (0..row.len()).map(|column| text(row, column)).collect()).collect()
}

/// The files under `folder` in which `text` stands as it is.
pub fn files_holding(folder: &Path, text: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let holds = |path: &PathBuf| fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text));
    paths
        .flat_map(
            |path| if path.is_dir() { files_holding(&path, text) } else { Vec::from_iter(Some(path).filter(holds)) },
        )
        .collect()
}
