//! Child processes that cannot outlive the rig: each exits when its standard input closes.

use std::{
    fs::{self, File},
    io::Write,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Output, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
        mpsc,
    },
    thread,
};

use crate::{PATIENCE, answers, eventually, until};

/// From below the range of outgoing connections, so that a port stays free while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(10_000..25_000).into());
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// A program that can be stopped and started again. Its output is appended to two files.
pub struct Process {
    pub command: Command,
    log: PathBuf,
    child: Option<Child>,
}

impl Process {
    pub fn new(command: Command, log: &Path) -> Self {
        Self { command, log: log.into(), child: None }
    }

    /// Has `wrapper` run the command, from its next start.
    pub fn wrap(&mut self, wrapper: &[&str]) {
        let mut wrapped = Command::new(wrapper[0]);
        wrapped.args(&wrapper[1..]).arg(self.command.get_program()).args(self.command.get_args());
        wrapped.envs(self.command.get_envs().filter_map(|(key, value)| Some((key, value?))));
        self.command = wrapped;
    }

    /// Does nothing if it is running.
    pub fn start(&mut self) {
        if self.exit_status().is_some() || self.child.is_none() {
            let append = |path: &Path| File::options().create(true).append(true).open(path).unwrap();
            self.command
                .stdin(Stdio::piped())
                .stdout(append(&self.log.with_extension("out")))
                .stderr(append(&self.log));
            self.child = Some(self.command.spawn().unwrap());
        }
    }

    pub async fn serving(&mut self, url: &str) {
        eventually(url, async || {
            assert!(self.exit_status().is_none(), "{:?} exited:\n{}", self.command.get_program(), self.log());
            answers(url).await
        })
        .await;
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    pub fn id(&self) -> u32 {
        self.child.as_ref().expect("the process was never started").id()
    }

    pub fn signal(&self, name: &str) {
        signal(self.id(), name);
    }

    pub async fn exited(&mut self) -> ExitStatus {
        until("the process to exit", async || self.exit_status()).await
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.log.with_extension("out")).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("{text:?} in {}", self.log.display()), async || self.log().contains(text)).await;
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.try_wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a command with `input`, and ends it if it takes too long, as a server that should have refused to start would.
pub fn run_to_end(command: &mut Command, input: &str) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It need not read it.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let (id, (done, on_done)) = (child.id(), mpsc::channel());
    thread::spawn(move || done.send(child.wait_with_output().unwrap()));
    on_done.recv_timeout(2 * PATIENCE).unwrap_or_else(|_| {
        signal(id, "KILL");
        panic!("{:?} did not end", command.get_program())
    })
}

pub fn signal(process: u32, name: &str) {
    let sent = Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &process.to_string()]).status();
    assert!(sent.unwrap().success());
}
