//! The README's five steps, taken from its own text.

use std::{fs, process::Command};

use sotto_tests::{
    CHECKOUT,
    installation::program,
    person::Person,
    process::{Process, free_port, run_to_end},
    python::Python,
    synapse::{SERVER_NAME, Synapse},
};

#[tokio::test]
async fn the_five_steps_lead_to_an_encrypted_answer() {
    let (python, folder, port) = (Python::install().unwrap(), tempfile::tempdir().unwrap(), free_port());
    let (_agent, agent_url) = python.agent("scripted_agent", &[], folder.path()).await;
    let readme = fs::read_to_string(format!("{CHECKOUT}/README.md")).unwrap();
    // Only the addresses differ. Each step is the first thing in backticks on its line.
    let readme = readme
        .replace("localhost:8008", &format!("127.0.0.1:{port}"))
        .replace("http://localhost:9999", &agent_url)
        .replace("example.org", SERVER_NAME);
    let step = |number: u8| {
        readme.lines().find(|line| line.starts_with(&format!("{number}. "))).unwrap().split('`').nth(1).unwrap()
    };
    let command = |line: &str| -> Command {
        let mut command = program(line.split(' ').next().unwrap());
        command.args(line.split(' ').skip(1)).current_dir(folder.path());
        command
    };
    let succeeds = |line: &str| {
        let output = run_to_end(&mut command(line), "");
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    };

    let listen = format!("127.0.0.1:{}", free_port());
    succeeds(&format!("{} --listen {listen} --metrics-listen 127.0.0.1:{}", step(1), free_port()));
    let synapse = Synapse::start(&python, folder.path(), port, &[folder.path().join(step(2))]).await;
    succeeds(step(3));
    let mut up = Process::new(command(step(4)), &folder.path().join("up.log"));
    up.start();
    let (person, ghost) = (Person::register_strict(&synapse.url, "person").await, step(5));
    up.serving(&format!("http://{listen}/healthz")).await;
    let room = person.room_with(&[ghost.into()], true).await;
    person.mention(&room, ghost, "/say-hello").await;
    assert!(person.trusts(&person.hears(&room, ghost, "said-hello.").await).await);
    succeeds("sotto doctor --dir sotto");
    up.signal("TERM");
    assert!(up.exited().await.success());
}
