//! `cargo demo`: the whole of Sotto on loopback, with a person talking to an agent in an encrypted room.
#![recursion_limit = "256"]

mod table;

use std::{
    env,
    io::{self, IsTerminal, Write},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Parser;
use sotto_tests::{
    installation::Installation,
    person::{PASSWORD, Person},
    process::free_port,
    python::Python,
    synapse::{SERVER_NAME, Synapse},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{sleep, timeout},
};

const SCRIPT: [&str; 4] = ["Can the homeserver read this?", "Count down for me.", "Book a table.", "four"];
/// Above Sotto's own limit on a task, after which it says so in the room.
const LONGEST_WAIT: Duration = Duration::from_mins(35);

/// Runs Synapse, an agent and Sotto on loopback, and talks to the agent in an encrypted room.
#[derive(Parser)]
#[command(name = "cargo demo")]
struct Options {
    /// Talk to your own A2A agent
    #[arg(long, value_name = "URL")]
    agent: Option<String>,
    /// Allow an http:// agent that is not on this machine
    #[arg(long, requires = "agent")]
    allow_plain_http: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(cargo) = env::var_os("CARGO") {
        let mut build = Command::new(cargo);
        build.args(["build", "--workspace", "--bin", "sotto", "--bin", "sotto-crypto"]);
        build.args((!cfg!(debug_assertions)).then_some("--release")).current_dir(env!("CARGO_MANIFEST_DIR"));
        ensure!(build.status()?.success(), "Sotto did not build");
    }
    let python = Python::install()?;
    // In /tmp, because the path of a Unix socket must be short.
    let folder = tempfile::Builder::new().prefix("sotto-demo-").tempdir_in("/tmp")?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        ended = run(&options, &python, folder.path()) => ended,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

async fn run(options: &Options, python: &Python, folder: &Path) -> Result<()> {
    eprintln!("Starting Synapse, the agent and Sotto on loopback");
    let (_agent, agent_url, script) = match &options.agent {
        Some(url) => (None, url.clone(), &["Hello! What can you do?"][..]),
        None => {
            let (agent, url) = python.agent("demo_agent", &[], folder).await;
            (Some(agent), url, &SCRIPT[..])
        }
    };
    let port = free_port();
    let mut sotto = Installation::init(folder, &format!("http://127.0.0.1:{port}"), &[]);
    let mut add = vec!["agent", "add", "demo", &agent_url];
    add.extend(options.allow_plain_http.then_some("--allow-plain-http"));
    let added = sotto.output("sotto", &add);
    ensure!(added.status.success(), "{}", String::from_utf8_lossy(&added.stderr).trim_start_matches("error: "));
    let synapse = Synapse::start(python, folder, port, &[sotto.dir.join("registration.yaml")]).await;
    sotto.start().await;

    let (person, ghost) = (Person::register(&synapse.url, "you").await, format!("@agent-demo:{SERVER_NAME}"));
    let room = person.room_with(std::slice::from_ref(&ghost), true).await;
    person.hears(&room, &ghost, "Hello").await;
    let mut chat = Chat { sotto, person, room, ghost, shown: 0 };
    table::row(["What the person reads", "What the homeserver stored", "What the ledger holds"]);
    for prompt in script {
        let state = timeout(LONGEST_WAIT, chat.ask(prompt)).await?;
        ensure!(
            ["delivered", "awaiting_input"].contains(&&*state),
            "no answer; Sotto's log:\n{}",
            chat.sotto.appservice.log()
        );
    }
    if !io::stdin().is_terminal() {
        return Ok(());
    }

    println!("\nTo join in from your own Matrix client:");
    println!("  homeserver {}\n  user       {}\n  password   {PASSWORD}", synapse.url, chat.person.id);
    println!("Or type to the agent here. Ctrl-D ends the demo.");
    let (typed, mut lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| typed.blocking_send(line))
    });
    loop {
        print!("you> ");
        io::stdout().flush()?;
        let Some(line) = lines.recv().await else { return Ok(()) };
        if !line.trim().is_empty() {
            timeout(LONGEST_WAIT, chat.ask(&line)).await?;
        }
    }
}

struct Chat {
    sotto: Installation,
    person: Person,
    room: String,
    ghost: String,
    /// How many of the ghost's messages are on the screen.
    shown: usize,
}

impl Chat {
    /// Shows the prompt and all that follows it, and returns the state in which its job came to rest.
    async fn ask(&mut self, prompt: &str) -> String {
        self.show_news().await;
        let asked = self.person.mention(&self.room, &self.ghost, prompt).await;
        let envelope = format!(
            "SELECT terminal_reason FROM bridge_encrypted_intake WHERE matrix_event_id = '{asked}' AND terminal_reason IS NOT NULL"
        );
        sotto_tests::until("the envelope to be opened", async || self.sotto.ledger(&envelope).await.pop()).await;
        self.show("you", prompt, &asked).await;
        loop {
            sleep(Duration::from_millis(200)).await;
            let busy = "SELECT state FROM bridge_delegations WHERE ended_at IS NULL AND (state <> 'awaiting_input' OR lease_owner IS NOT NULL)
                UNION ALL SELECT kind FROM bridge_outbox WHERE due_at IS NOT NULL";
            let is_busy = !self.sotto.ledger(busy).await.is_empty();
            let sent = self.sotto.ledger("SELECT event_id FROM bridge_outbox WHERE event_id IS NOT NULL").await.len();
            self.show_news().await;
            if !is_busy && self.shown >= sent {
                return self.latest_job().await.swap_remove(0);
            }
        }
    }

    async fn show_news(&mut self) {
        for heard in self.person.heard(&self.room, &self.ghost).iter().skip(self.shown) {
            let speaker = if heard.id() == heard.original_id() { "agent" } else { "agent (edit)" };
            self.show(speaker, heard.text(), heard.id()).await;
            self.shown += 1;
        }
    }

    async fn show(&self, speaker: &str, text: &str, event: &str) {
        let stored = self.person.stored(&self.room, event).await;
        let ciphertext: String =
            stored["content"]["ciphertext"].as_str().unwrap_or_default().chars().take(30).collect();
        let stored = format!("{}\n{ciphertext}…", stored["type"].as_str().unwrap_or_default());
        let held = match &self.latest_job().await[..] {
            [state, prompt] if state != "none" => format!("job: {state}\nprompt: {prompt}"),
            _ => "no job".into(),
        };
        table::row([&format!("{speaker}: {text}"), &stored, &held]);
    }

    /// Its state, and the text of its prompt as the ledger has it.
    async fn latest_job(&self) -> Vec<String> {
        let latest =
            "SELECT state, COALESCE(prompt ->> 'text', '(erased)') FROM bridge_delegations ORDER BY id DESC LIMIT 1";
        self.sotto.ledger(latest).await.pop().unwrap_or_else(|| vec!["none".into(); 2])
    }
}
