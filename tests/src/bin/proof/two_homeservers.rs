//! A person on the partner's homeserver shares an encrypted room with ghosts on the home one.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde_json::Value;
use sotto_tests::{
    checker::{Asked, Evidence},
    eventually, pause,
    person::Person,
    process::run_to_end,
};
use tokio::{task::spawn_blocking, time::sleep};

use crate::stack::Stack;

const GHOST: &str = "@agent-a:home.test";
const MARK: &str = "proofword";
const SIDECARS: [&str; 2] = ["crypto-1", "crypto-2"];
const BETWEEN_MENTIONS: Duration = Duration::from_millis(600);
/// Longer than any takeover should take, so that it is the other replica that ends the pause.
const DOWN_FOR: Duration = Duration::from_secs(8);

struct Proof {
    stack: Arc<Stack>,
    partner: Person,
    room: String,
}

pub async fn run() {
    let stack = Arc::new(Stack::new());
    stack.compose(&["build"]);
    stack.up().await;
    the_split_is_enforced(&stack);
    println!(
        "ok 0: the images have no shell, run as users on read-only roots, and share no network that they should not"
    );

    let partner = Person::register_strict(&stack.urls()[1], "partner").await;
    let room = partner.room_with(&[GHOST.into()], true).await;
    let proof = Proof { stack, partner, room };
    assert!(proof.partner.trusts(&proof.partner.hears(&proof.room, GHOST, "Hello").await).await);
    println!("ok 1: the ghost's device is provisioned, and seen as cross-signed across federation");
    proof.is_answered_unread().await;
    println!("ok 2: a mention is answered, and neither homeserver's database holds any plaintext");
    proof.refuses_a_stranger().await;
    println!("ok 3: a user of that server who is not allowed is refused");
    proof.waits_for_a_key_behind_a_cut().await;
    println!("ok 4: the key arrives long after the event, and the answer comes once");
    proof.keeps_its_devices().await;
    println!("ok 5: everything restarts, and the devices are the same");
    proof.recovers_its_keys().await;
    println!("ok 6: the key store is destroyed and recovered from backup, under the same identity");
    fails_over(&proof.stack).await;
}

fn the_split_is_enforced(stack: &Stack) {
    let inspect = |service: &str| serde_json::from_str::<Value>(&stack.on(service, &["inspect"])).unwrap()[0].take();
    for (service, forbidden) in [
        ("sotto-1", &["keys-db"][..]),
        ("sotto-2", &["keys-db"]),
        ("crypto-1", &["ledger-db", "agent"]),
        ("crypto-2", &["ledger-db", "agent"]),
    ] {
        let own = inspect(service);
        assert!(
            own["HostConfig"]["ReadonlyRootfs"] == true && own["Config"]["User"].as_str().unwrap().starts_with("1000")
        );
        assert!(own["Config"]["Healthcheck"]["Test"].is_array() && own["Mounts"].as_array().unwrap().len() == 1);
        assert!(
            !run_to_end(Command::new("docker").args(["exec", &stack.container(service), "sh", "-c", ":"]), "")
                .status
                .success()
        );
        for other in forbidden.iter().map(|other| inspect(other)) {
            let mut networks = own["NetworkSettings"]["Networks"].as_object().unwrap().keys();
            assert!(networks.all(|network| other["NetworkSettings"]["Networks"].get(network).is_none()), "{service}");
        }
    }
}

fn audit(stack: &Stack) -> String {
    ["sotto-1", "sotto-2"].map(|replica| stack.on(replica, &["logs"])).concat()
}

impl Proof {
    async fn is_answered(&self, tag: &str) {
        self.partner.mention(&self.room, GHOST, &format!("/say-{MARK}{tag}")).await;
        assert!(self.partner.trusts(&self.partner.hears(&self.room, GHOST, &format!("said-{MARK}{tag}.")).await).await);
    }

    async fn is_answered_unread(&self) {
        self.is_answered("first").await;
        for database in ["home-db", "partner-db"] {
            let dump = self.stack.exec(database, &["pg_dump", "synapse"]);
            assert!(dump.contains(&self.room) && !dump.contains(MARK), "{database}");
        }
    }

    async fn refuses_a_stranger(&self) {
        let stranger = Person::register(&self.stack.urls()[1], "stranger").await;
        stranger.join(&self.room).await;
        stranger.mention(&self.room, GHOST, "/say-forbidden").await;
        stranger.hears(&self.room, GHOST, "not allowed").await;
        assert!(!self.stack.on("agent", &["logs"]).contains("forbidden"));
        stranger.leave(&self.room).await;
    }

    async fn waits_for_a_key_behind_a_cut(&self) {
        let kept = self.partner.withhold_keys(&self.room).await;
        let asked = self.partner.mention(&self.room, GHOST, "/say-late").await;
        let attempts = format!("SELECT attempts > 0 FROM bridge_encrypted_intake WHERE matrix_event_id = '{asked}'");
        eventually("the envelope", async || {
            self.stack.exec("ledger-db", &["psql", "ledger", "-Atc", &attempts]).trim() == "t"
        })
        .await;
        self.stack.cut("partner", "federation");
        let keys = kept.caught().await;
        drop(kept);
        self.partner.wire.deliver(&keys).await;
        pause(20).await;
        assert!(!self.stack.on("agent", &["logs"]).contains("late"));
        self.stack.heal("partner", "federation", "partner.test");
        eventually("the answer", async || {
            // Synapse tries a server again only when it has something new for it.
            self.partner.say(&self.room, "Is the link back?").await;
            pause(2).await;
            self.partner.times_heard(&self.room, GHOST, "said-late.") > 0
        })
        .await;
        self.is_answered("healed").await;
        assert_eq!(
            (
                self.partner.times_heard(&self.room, GHOST, "said-late."),
                self.stack.on("agent", &["logs"]).matches("late").count()
            ),
            (1, 1)
        );
    }

    fn identities(&self) -> String {
        self.stack.exec(SIDECARS[0], &["sotto-crypto", "identities", "--dir", "/data"])
    }

    async fn keeps_its_devices(&self) {
        let before = (self.identities(), self.partner.devices_of(GHOST).await);
        self.stack.compose(&["stop"]);
        self.stack.up().await;
        self.is_answered("restarted").await;
        assert_eq!((self.identities(), self.partner.devices_of(GHOST).await), before);
    }

    async fn recovers_its_keys(&self) {
        let (stack, master) = (&self.stack, self.partner.master_key_of(GHOST).await);
        let (key, device) = (
            stack.exec(SIDECARS[0], &["sotto-crypto", "recovery-key", "--dir", "/data"]),
            self.partner.devices_of(GHOST).await,
        );
        for sidecar in SIDECARS {
            stack.on(sidecar, &["kill"]);
        }
        stack.exec(
            "keys-db",
            &["psql", "-c", "DROP DATABASE keys WITH (FORCE)", "-c", "CREATE DATABASE keys OWNER keys"],
        );
        let recovered = run_to_end(
            &mut stack.command(&["run", "--rm", "--no-deps", "-T", SIDECARS[0], "recover", "--dir", "/data"]),
            &key,
        );
        let said = String::from_utf8(recovered.stdout).unwrap();
        let restored = said.lines().find(|line| line.starts_with(GHOST));
        assert!(recovered.status.success() && restored.is_some_and(|line| !line.contains(" 0 room keys")), "{said}");
        // One alone, so that it is known to own every ghost that is used next.
        stack.on(SIDECARS[0], &["start"]);
        eventually("the new device", async || {
            self.partner.devices_of(GHOST).await.as_object().unwrap().keys().all(|id| device.get(id).is_none())
        })
        .await;
        self.partner.looks_up(GHOST).await;
        self.is_answered("recovered").await;
        assert_eq!(self.partner.master_key_of(GHOST).await, master);
    }
}

#[derive(Clone, Copy, Debug)]
enum Blow {
    Killed,
    Frozen,
    CutOffFromPostgres,
    Restarted,
}

/// The sidecars alternate, because each blow leaves every ghost with the other one.
const BLOWS: [(&str, Blow); 8] = [
    ("sotto-1", Blow::Killed),
    ("crypto-1", Blow::Killed),
    ("sotto-2", Blow::Frozen),
    ("crypto-2", Blow::Frozen),
    ("sotto-1", Blow::CutOffFromPostgres),
    ("crypto-1", Blow::CutOffFromPostgres),
    ("ledger-db", Blow::Restarted),
    ("keys-db", Blow::Restarted),
];

fn strike(stack: &Stack, service: &str, blow: Blow) {
    let for_a_while = |down: &[&str], up: &[&str]| {
        stack.on(service, down);
        std::thread::sleep(DOWN_FOR);
        stack.on(service, up);
    };
    match blow {
        Blow::Killed => for_a_while(&["kill"], &["start"]),
        Blow::Frozen => for_a_while(&["pause"], &["unpause"]),
        Blow::Restarted => drop(stack.on(service, &["restart"])),
        Blow::CutOffFromPostgres => {
            let network = if service.starts_with("sotto") { "ledger" } else { "keys" };
            stack.cut(service, network);
            std::thread::sleep(DOWN_FOR);
            stack.heal(service, network, service);
        }
    }
}

async fn fails_over(stack: &Arc<Stack>) {
    let (asker, ghosts) = (
        Person::register(&stack.urls()[0], "asker").await,
        ["b", "c", "d"].map(|name| format!("@agent-{name}:home.test")),
    );
    let room = asker.room_with(&ghosts, true).await;
    for ghost in &ghosts {
        asker.mention(&room, ghost, "/say-ready").await;
        asker.hears(&room, ghost, "said-ready.").await;
    }
    stack.on(SIDECARS[1], &["start"]);
    stack.is_healthy(SIDECARS[1]).await;

    // Each mention with the number of the blow that it met.
    let (sent, blow_number) = (RefCell::new(Vec::<(Asked, usize)>::new()), Cell::new(0));
    let asking = async {
        for (number, ghost) in ghosts.iter().cycle().enumerate().take_while(|_| blow_number.get() < BLOWS.len()) {
            let tag = format!("{MARK}{number}");
            let event = asker.mention(&room, ghost, &format!("/say-{tag}")).await;
            let asked = Asked { event, tag, room: room.clone(), sender: asker.id.clone(), ghost: ghost.clone() };
            sent.borrow_mut().push((asked, blow_number.get()));
            sleep(BETWEEN_MENTIONS).await;
        }
    };
    let striking = async {
        for (service, blow) in BLOWS {
            pause(2).await;
            let owned = stack.clone();
            spawn_blocking(move || strike(&owned, service, blow)).await.unwrap();
            if !service.ends_with("db") {
                stack.is_healthy(service).await;
            }
            pause(3).await;
            blow_number.set(blow_number.get() + 1);
        }
    };
    tokio::join!(asking, striking);

    let sent = sent.into_inner();
    let mut evidence = Evidence { asked: sent.iter().map(|(asked, ..)| asked.clone()).collect(), ..Default::default() };
    eventually("every mention to end", async || {
        pause(1).await;
        evidence.audit = audit(stack);
        evidence.open() == 0
    })
    .await;
    evidence.said = asker.history(&room).await;
    let sent_at = HashMap::<_, _>::from_iter(
        evidence
            .said
            .iter()
            .map(|(stored, heard)| (heard.id().to_owned(), stored["origin_server_ts"].as_u64().unwrap())),
    );
    evidence.said.retain(|(stored, _)| stored["sender"] != *asker.id);
    evidence.agent_log = stack.on("agent", &["logs"]);
    evidence.leaks.extend(stack.exec("ledger-db", &["pg_dump", "ledger"]).contains(MARK).then(|| "the ledger".into()));
    let verdict = evidence.judge(|_, _| true);
    assert_eq!(verdict.broken, [""; 0]);
    println!(
        "ok 7: of {} mentions none was lost, run twice or answered twice, and no Megolm index was reused ({} were told that the outcome is unknown)",
        sent.len(),
        verdict.unknown,
    );
    for (number, (service, blow)) in BLOWS.iter().enumerate() {
        let wait = |asked: &Asked| {
            let answer = evidence.said.iter().find(|(_, heard)| heard.text() == format!("said-{}.", asked.tag))?;
            Some(sent_at[answer.1.id()] - sent_at[&asked.event])
        };
        let longest = sent.iter().filter(|(.., met)| *met == number).filter_map(|(asked, ..)| wait(asked)).max();
        println!("   longest pause with {service} {blow:?}: {:.1} s", longest.unwrap() as f64 / 1e3);
    }
}
