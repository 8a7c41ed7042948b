//! The Python environment that holds Synapse and the A2A SDK.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::process::{Process, free_port};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python");
const FRAMEWORKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/frameworks");

pub struct Python(PathBuf);

impl Python {
    /// Installs the pinned packages into the user's cache, unless they are there.
    pub fn install() -> Result<Self> {
        let cache =
            env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")));
        let cache = cache.context("set HOME or XDG_CACHE_HOME")?.join("sotto");
        fs::create_dir_all(&cache)?;
        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;

        let (venv, wanted) = (cache.join("servers"), Path::new(SOURCES).join("requirements.txt"));
        let (python, installed) = (venv.join("bin/python"), venv.join("requirements.txt"));
        if !python.exists() || fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
            eprintln!("Installing Synapse and the A2A SDK into {}", venv.display());
            let made = Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv).status();
            ensure!(
                made.is_ok_and(|status| status.success()),
                "this needs Python 3.10 or later with venv (on Debian: python3-venv)"
            );
            let mut pip = Command::new(&python);
            let pip = pip.args(["-m", "pip", "install", "--requirement"]).arg(&wanted).stdout(std::io::stderr());
            ensure!(pip.status()?.success(), "pip could not install the packages in {}", wanted.display());
            fs::copy(&wanted, installed)?;
        }
        Ok(Self(python))
    }

    /// Runs `module` until the returned command's standard input closes.
    pub fn module(&self, module: &str) -> Command {
        let mut command = Command::new(&self.0);
        command.args(["-B", "-m", "tethered", module]).env("PYTHONPATH", SOURCES);
        command
    }

    /// Runs `module` to its end, in `folder`.
    pub fn run(&self, module: &str, folder: &Path) {
        let mut command = Command::new(&self.0);
        assert!(
            command
                .args(["-B", "-m", module])
                .env("PYTHONPATH", SOURCES)
                .current_dir(folder)
                .status()
                .unwrap()
                .success()
        );
    }

    /// Starts the scripted model, and returns it with the address of its API.
    pub async fn model(&self, folder: &Path) -> (Process, String) {
        let (port, mut command) = (free_port(), self.module("scripted_model"));
        command.arg(port.to_string());
        let (mut model, url) =
            (Process::new(command, &folder.join("model.log")), format!("http://127.0.0.1:{port}/v1"));
        model.start();
        model.serving(&format!("{url}/models")).await;
        (model, url)
    }

    /// Starts one of the frameworks' agents, in an environment that uv makes from the head of its script. Returns it
    /// with `address`, moved from port 9999 to its own.
    pub async fn framework(&self, script: &str, address: &str, model_url: &str, folder: &Path) -> (Process, String) {
        let uv = |arguments: &[&str]| {
            let output = Command::new(self.0.with_file_name("uv"))
                .args(arguments)
                .arg(format!("{FRAMEWORKS}/{script}.py"))
                .output()
                .unwrap();
            assert!(output.status.success(), "uv {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        };
        uv(&["sync", "--compile-bytecode", "--script"]);
        let (port, mut command) = (free_port(), Self(uv(&["python", "find", "--script"]).trim().into()).module(script));
        let settings = fs::read_to_string(format!("{FRAMEWORKS}/environment")).unwrap();
        command.envs(settings.lines().filter_map(|line| line.split_once('='))).current_dir(folder);
        command
            .env("PYTHONPATH", format!("{SOURCES}:{FRAMEWORKS}"))
            .env("MODEL_URL", model_url)
            .env("PORT", port.to_string());
        let mut agent = Process::new(command, &folder.join("framework.log"));
        let url = address.replace("localhost:9999", &format!("127.0.0.1:{port}"));
        agent.start();
        agent.serving(&format!("{url}/.well-known/agent-card.json")).await;
        (agent, url)
    }

    /// Starts an agent from this folder, and returns it with its address.
    pub async fn agent(&self, module: &str, options: &[&str], folder: &Path) -> (Process, String) {
        let (port, mut command) = (free_port(), self.module(module));
        command.arg(port.to_string()).args(options);
        let (mut agent, url) = (Process::new(command, &folder.join("agent.log")), format!("http://127.0.0.1:{port}"));
        agent.start();
        agent.serving(&format!("{url}/.well-known/agent-card.json")).await;
        (agent, url)
    }
}
