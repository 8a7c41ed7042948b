//! A person on another homeserver, with both servers on loopback.

use sotto_tests::{
    installation::{DELEGATION, Installation, files_holding},
    pause,
    person::Person,
    process::free_port,
    python::Python,
    synapse::{Federation, Synapse},
};

use crate::{ENVELOPES, KEYLESS};

#[tokio::test]
async fn an_allowed_person_on_another_homeserver_is_answered_and_neither_server_can_read_it() {
    let (python, folder) = (Python::install().unwrap(), tempfile::tempdir().unwrap().keep());
    let (folder, [client_port, home_port, away_port]) = (folder.as_path(), [(); 3].map(|()| free_port()));
    let (home_name, away_name) = (Federation::name(home_port), Federation::name(away_port));
    let mut sotto =
        Installation::init(folder, &format!("http://127.0.0.1:{client_port}"), &["--server-name", &home_name]);
    let (registration, away_folder) = ([sotto.dir.join("registration.yaml")], folder.join("away"));
    let (home, mut away, (_agent, agent_url)) = tokio::join!(
        Synapse::start_with(
            &python,
            folder,
            client_port,
            &registration,
            Some(Federation { own_port: home_port, peer_port: away_port })
        ),
        Synapse::start_with(
            &python,
            &away_folder,
            free_port(),
            &[],
            Some(Federation { own_port: away_port, peer_port: home_port })
        ),
        python.agent("scripted_agent", &[], folder),
    );
    sotto.run("sotto", &["agent", "add", "a", &agent_url, "--allow", &format!("@partner:{away_name}")]);
    sotto.start().await;

    let (ghost, partner) = (format!("@agent-a:{home_name}"), Person::register_strict(&away.url, "partner").await);
    let room = partner.room_with(std::slice::from_ref(&ghost), true).await;
    partner.mention(&room, &ghost, "/say-acrossmarker").await;
    assert!(partner.trusts(&partner.hears(&room, &ghost, "said-acrossmarker.").await).await);
    for server in [&home, &away] {
        assert!(
            files_holding(&server.folder, "acrossmarker").is_empty()
                && !files_holding(&server.folder, &room).is_empty()
        );
    }

    let stranger = Person::register(&away.url, "stranger").await;
    stranger.join(&room).await;
    let refused = stranger.mention(&room, &ghost, "/say-never").await;
    assert_eq!(sotto.audited(DELEGATION, &refused).await["terminal_reason"], "sender_not_allowed");

    let kept = partner.withhold_keys(&room).await;
    let asked = partner.mention(&room, &ghost, "/say-late").await;
    sotto.row_reaches(ENVELOPES, &asked, KEYLESS).await;
    away.restart().await;
    sotto.restart().await;
    partner.wire.deliver(&kept.caught().await).await;
    partner.hears(&room, &ghost, "said-late.").await;
    pause(1).await;
    assert_eq!(partner.times_heard(&room, &ghost, "said-late."), 1);
}
