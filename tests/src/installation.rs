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

use crate::{
    process::{Process, free_port},
    synapse::SERVER_NAME,
    until,
};

pub const DELEGATION: &str = "fgentic.delegation.v1";
pub const INTAKE: &str = "fgentic.encrypted_intake.v1";
pub const IDENTITY: &str = "fgentic.identity.v1";
pub const TRANSACTION: &str = "fgentic.appservice_transaction.v1";

/// A program that was built beside the running test or demo.
pub fn program(name: &str) -> Command {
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
    ledger_url: String,
}

impl Installation {
    /// Runs `sotto init` in `parent`, with `more` arguments.
    pub fn init(parent: &Path, homeserver: &str, database_url: Option<&str>, more: &[&str]) -> Self {
        let dir = parent.join("sotto");
        let [listen, metrics] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let serve = |name: &str| {
            let mut command = program(name);
            command.args(["serve", "--supervised", "--dir"]).arg(&dir);
            Process::new(command, &parent.join(format!("{name}.log")))
        };
        let embedded = format!("sqlite:{}", dir.join("app/ledger.sqlite").display());
        let installation = Self {
            url: format!("http://{listen}"),
            metrics_url: format!("http://{metrics}/metrics"),
            appservice: serve("sotto"),
            sidecar: serve("sotto-crypto"),
            ledger_url: database_url.map_or(embedded, Into::into),
            dir,
        };
        let mut init = vec!["init", "--homeserver", homeserver];
        if !more.contains(&"--server-name") {
            init.extend(["--server-name", SERVER_NAME]);
        }
        init.extend(["--listen", &listen, "--metrics-listen", &metrics].iter().chain(more));
        init.extend(database_url.into_iter().flat_map(|url| ["--database-url", url]));
        installation.run("sotto", &init);
        installation
    }

    /// Runs a command on this installation, and returns what it printed.
    pub fn run(&self, name: &str, arguments: &[&str]) -> String {
        let output = self.output(name, arguments);
        assert!(output.status.success(), "{name} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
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
        let path = self.dir.join("app/sotto.toml");
        fs::write(&path, format!("{}{lines}\n", fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Starts another appservice on this ledger and sidecar, from a folder of its own. Returns it and its address.
    pub async fn replica(&self) -> (Process, String) {
        let (dir, listen) = (self.dir.with_file_name("replica"), format!("127.0.0.1:{}", free_port()));
        fs::create_dir_all(dir.join("app")).unwrap();
        fs::copy(self.dir.join("app/sotto.toml"), dir.join("app/sotto.toml")).unwrap();
        let mut command = program("sotto");
        command.args(["serve", "--supervised", "--dir"]).arg(&dir).envs(self.overrides());
        command.env("SOTTO_SIDECAR", self.dir.join("run/crypto.sock")).env("SOTTO_LISTEN", &listen);
        command.env("SOTTO_METRICS_LISTEN", format!("127.0.0.1:{}", free_port()));
        let mut replica = Process::new(command, &dir.with_extension("log"));
        replica.start();
        replica.serving(&format!("http://{listen}/readyz")).await;
        (replica, format!("http://{listen}"))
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

    pub fn kill(&mut self) {
        self.appservice.kill();
        self.sidecar.kill();
    }

    pub async fn restart(&mut self) {
        self.kill();
        self.start().await;
    }

    pub fn audit(&self, schema: &str) -> Vec<Value> {
        let output = if schema == IDENTITY { &self.sidecar } else { &self.appservice }.output();
        let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|record| record["audit_schema"] == schema)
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

    /// Waits until the row for `event` in `table` meets `condition`.
    pub async fn row_reaches(&self, table: &str, event: &str, condition: &str) {
        let find = format!("SELECT matrix_event_id FROM {table} WHERE matrix_event_id = '{event}' AND {condition}");
        until(&find, async || self.ledger(&find).await.pop()).await;
    }

    pub fn output(&self, name: &str, arguments: &[&str]) -> Output {
        self.command(name, arguments).output().unwrap()
    }

    /// A command on this installation, under its overrides.
    pub fn command(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = program(name);
        command.args(arguments).arg("--dir").arg(&self.dir).envs(self.overrides());
        command
    }
}

pub async fn query(database_url: &str, statement: &str) -> Vec<Vec<String>> {
    sqlx::any::install_default_drivers();
    let mut connection = AnyConnection::connect(database_url).await.unwrap();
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
