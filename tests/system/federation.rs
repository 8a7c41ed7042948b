//! A person on another homeserver, with both servers on loopback.

use sotto_tests::{
    installation::{DELEGATION, Installation, files_holding},
    pause,
    person::Person,
    process::free_port,
    python::Python,
    synapse::{Federation, Synapse},
};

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
            Some(Federation { own_port: home_port, peer_port: away_port }),
            serde_json::Value::Null,
        ),
        Synapse::start_with(
            &python,
            &away_folder,
            free_port(),
            &[],
            Some(Federation { own_port: away_port, peer_port: home_port }),
            serde_json::Value::Null,
        ),
        python.agent("scripted_agent", &[], folder),
    );
    sotto.run(
        "sotto",
        &["agent", "add", "a", &agent_url, "--allow", &format!("@partner:{away_name}"), "--allow", &home_name],
    );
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

    // While the other homeserver hangs, a seal that needs an invitee's devices holds up no other room.
    let local = Person::register(&home.url, "local").await;
    let (shared, private) = (
        local.room_with(std::slice::from_ref(&ghost), true).await,
        local.room_with(std::slice::from_ref(&ghost), true).await,
    );
    local.hears(&private, &ghost, "decrypts").await;
    local.invite(&shared, &Person::register(&away.url, "invitee").await.id).await;
    local.say(&shared, "so that this client has its sessions").await;
    away.process.signal("STOP");
    let waiting = local.mention(&shared, &ghost, "/say-shared").await;
    sotto.job_reaches(&waiting, "reply_pending").await;
    local.mention(&private, &ghost, "/say-private").await;
    local.hears(&private, &ghost, "said-private.").await;
    assert_eq!(local.times_heard(&shared, &ghost, "said-shared."), 0);
    away.process.signal("CONT");
    local.hears(&shared, &ghost, "said-shared.").await;

    let kept = partner.withhold_keys(&room).await;
    let asked = partner.mention(&room, &ghost, "/say-late").await;
    sotto.lacks_the_key_of(&asked).await;
    away.restart().await;
    sotto.restart().await;
    partner.wire.deliver(&kept.caught().await).await;
    partner.hears(&room, &ghost, "said-late.").await;
    pause(1).await;
    assert_eq!(partner.times_heard(&room, &ghost, "said-late."), 1);
}
