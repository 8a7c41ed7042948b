//! What an agent is shown of a room's past, and who decides that.

use std::{collections::BTreeSet, env};

use matrix_sdk::ruma::{UserId, events::room::member::MembershipState};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;
use sotto_tests::{
    installation::{DELEGATION, INTAKE},
    person::{Person, edit, in_thread, replying},
    proxy::Fault,
    snapshot::Snapshot,
    world::World,
};

use crate::meaning::{shown, text};

async fn recap(w: &World, person: &Person, room: &str, tag: &str) -> String {
    person.say(room, &format!("!recap 500 /say-{tag}")).await;
    person.hears(room, &w.ghost, &format!("said-{tag}.")).await;
    shown(w, tag)
}

/// Returns once the ghost has responded.
async fn command(w: &World, person: &Person, room: &str, words: &str) -> String {
    let typed = person.say(room, words).await;
    person.hears_reply(room, &w.ghost, &typed).await.text().into()
}

#[tokio::test]
async fn a_recap_shows_the_conversation_and_says_how_much() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let root = guest.say(&room, "disk is full").await;
    guest.post(&room, in_thread(&root, text("in the thread"))).await;
    guest.send_as_is(&room, "m.room.message", text("forged by a homeserver")).await;
    owner.mention(&room, &w.ghost, "/work-3-slow").await;
    owner.hears(&room, &w.ghost, "said-slow.").await;
    command(&w, &owner, &room, "!help").await;

    let asked = owner.say(&room, "!recap /say-main").await;
    owner.hears(&room, &w.ghost, "said-main.\n\nThe agent was shown 3 messages; 1 left out.").await;
    let lines =
        |tag| Vec::from_iter(shown(&w, tag).lines().filter_map(|line| Some(line.strip_prefix("> ")?.to_owned())));
    assert_eq!(lines("main"), ["disk is full", "/work-3-slow", "said-slow."]);
    assert!(shown(&w, "main").contains(&format!("{} at 2", guest.id)));
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["history_messages"], 3);

    owner.post(&room, in_thread(&root, text("!recap /say-aside"))).await;
    owner.hears(&room, &w.ghost, "said-aside.").await;
    assert_eq!(lines("aside"), ["disk is full", "in the thread"]);
}

#[tokio::test]
async fn standing_history_runs_from_a_moderators_on_to_their_off_and_a_rollback_undoes_no_withdrawal() {
    let mut w = World::with(&[("sender_rate_burst", "100")]).await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    assert!(command(&w, &guest, &room, "!history on").await.starts_with("Only a moderator"));
    guest.say(&room, "before-on").await;
    assert!(command(&w, &owner, &room, "!history on").await.starts_with("History is on"));
    guest.say(&room, "after-on").await;
    for (tag, has_it) in [("first", true), ("second", false)] {
        w.answered(&owner, &room, tag).await;
        assert_eq!(["before-on", "after-on"].map(|word| shown(&w, tag).contains(word)), [false, has_it]);
    }
    assert_eq!(shown(&w, "second"), "/say-second");

    w.sotto.appservice.kill();
    let snapshot = Snapshot::take(&w.sotto.ledger_url).await;
    w.sotto.start().await;
    command(&w, &guest, &room, "!history me off").await;
    command(&w, &owner, &room, "!history off").await;
    // The commands are gone from the room too, so that only the homeserver's copy can tell.
    for heard in owner.timeline().iter().filter(|heard| heard.text().ends_with(" off")) {
        owner.redact(&room, heard.id()).await;
    }
    w.sotto.kill();
    snapshot.put_back().await;
    w.sotto.start().await;
    w.sotto.appservice.logs("the ledger has been rolled back").await;
    owner.say(&room, "after-off").await;
    w.answered(&owner, &room, "third").await;
    assert_eq!(shown(&w, "third"), "/say-third");
    let recapped = recap(&w, &owner, &room, "fourth").await;
    assert!(recapped.contains("after-off") && !recapped.contains("after-on"), "{recapped}");
}

#[tokio::test]
async fn a_room_that_was_promised_no_history_is_told_first_and_its_past_stays_out() {
    let w = World::with(&[("sender_rate_burst", "100")]).await;
    let set = |mode: &str| {
        w.sotto.edit("app/sotto.toml", |settings| {
            format!("{}history = '{mode}'\n", settings.split("history =").next().unwrap())
        });
        w.sotto.run("sotto", &["reload"]);
    };
    set("off");
    let (owner, room) = w.room().await;
    owner.hears(&room, &w.ghost, "History is off").await;
    owner.say(&room, "under-the-old-promise").await;
    assert!(command(&w, &owner, &room, "!recap").await.contains("nothing was run"));
    assert!(command(&w, &owner, &room, "!history on").await.contains("only their operator"));

    set("on-request");
    assert!(!recap(&w, &owner, &room, "first").await.contains("old-promise"));
    owner.say(&room, "under-the-new-promise").await;
    let recapped = recap(&w, &owner, &room, "second").await;
    assert!(recapped.contains("new-promise") && !recapped.contains("old-promise"));
    assert_eq!(owner.times_heard(&room, &w.ghost, "Nothing from before this notice"), 1);

    set("on");
    owner.say(&room, "before-standing").await;
    w.answered(&owner, &room, "third").await;
    owner.say(&room, "after-standing").await;
    w.answered(&owner, &room, "fourth").await;
    assert!(shown(&w, "third") == "/say-third" && shown(&w, "fourth").contains("after-standing"));
    assert_eq!(owner.times_heard(&room, &w.ghost, "History is on in this room"), 1);
}

#[tokio::test]
async fn keys_that_come_with_an_invite_open_a_recap_and_never_a_prompt() {
    let mut w = World::start().await;
    let unread = w.add_agent("unread", "", &[]);
    w.sotto.append_settings("history = 'off'");
    w.sotto.run("sotto", &["reload"]);
    let owner = Person::register_sharing_history(&w.synapse_url, &w.name("owner")).await;
    let room = owner.room_with(&[], true).await;
    let guest = w.guest("guest", &owner, &room).await;
    let earlier = guest.say(&room, "from before the invite").await;
    owner.hears(&room, &guest.id, "from before the invite").await;
    owner.say(&room, "and the inviter's own").await;
    for ghost in [&w.ghost, &unread] {
        owner.room(&room).invite_user_by_id(&UserId::parse(ghost).unwrap()).await.unwrap();
        owner.sees_member(&room, ghost, MembershipState::Join).await;
    }
    owner.say(&room, &format!("{} !recap /say-all", w.ghost)).await;
    owner.hears(&room, &w.ghost, "said-all.\n\nThe agent was shown 2 messages; 0 left out.").await;
    assert!(shown(&w, "all").contains("> from before the invite"));
    owner.post(&room, replying(&earlier, text(&format!("{unread} /say-blind")))).await;
    owner.hears(&room, &unread, "said-blind.").await;
    assert!(!shown(&w, "blind").contains("from before"));
    assert_eq!(w.sotto.key_store("SELECT kind FROM sotto_records WHERE kind LIKE '%undle%'").await, [[""; 0]; 0]);

    // The guest's session goes on, and its key has come only in the bundle.
    let kept_back = guest.wire.inject("/sendToDevice/m.room.encrypted", Fault::swallow());
    let unproven = guest.mention(&room, &w.ghost, "/say-unproven").await;
    assert_eq!(w.sotto.audited(INTAKE, &unproven).await["terminal_reason"], "restored_key");
    guest.wire.deliver(&kept_back.caught().await).await;
    w.answered(&guest, &room, "proven").await;
}

struct Remark {
    event: String,
    author: usize,
    /// Its latest, or none once it has been deleted.
    word: Option<String>,
}

/// `HISTORY_SEED` tries another history.
#[tokio::test]
async fn through_random_joins_leaves_edits_deletions_and_opt_outs_a_recap_shows_just_what_it_may() {
    let seed = env::var("HISTORY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut dice = StdRng::seed_from_u64(seed);
    let w = World::with(&[("sender_rate_burst", "1000"), ("room_rate_burst", "1000")]).await;
    let (owner, room) = w.room().await;
    let people = [owner, w.person("second").await, w.person("third").await];
    // For each: how many remarks there were when they joined, and whether they have opted out.
    let (mut joined, mut is_out) = ([Some(0), None, None], [false; 3]);
    let (mut remarks, mut times_shown, mut times_kept_out) = (Vec::<Remark>::new(), 0, 0);
    for step in 0..90 {
        let (who, word) = (dice.random_range(0..people.len()), format!("word{step}x"));
        let (person, place) = (&people[who], dice.random_range(0..remarks.len().max(1)));
        let Some(since) = joined[who] else {
            person.join(&room).await;
            joined[who] = Some(remarks.len());
            continue;
        };
        match (dice.random_range(0..20), remarks.get_mut(place)) {
            (0, _) if who > 0 => {
                person.leave(&room).await;
                person.sees_member(&room, &person.id, MembershipState::Leave).await;
                joined[who] = None;
            }
            (1..=2, _) => {
                is_out[who] = !is_out[who];
                person.say(&room, if is_out[who] { "!history me off" } else { "!history me on" }).await;
            }
            (3, Some(remark)) => {
                people[0].redact(&room, &remark.event).await;
                remark.word = None;
            }
            // Often by someone who is not its author.
            (4..=7, Some(remark)) => {
                person.post(&room, edit(&remark.event, json!({ "msgtype": "m.text", "body": word }))).await;
                remark.word.iter_mut().filter(|_| remark.author == who).for_each(|old| old.clone_from(&word));
            }
            (8..=11, _) => {
                let recapped = recap(&w, person, &room, &format!("step{step}y")).await;
                let found = BTreeSet::from_iter(recapped.split_whitespace().filter(|word| word.starts_with("word")));
                let allowed = remarks[since..].iter().filter(|remark| !is_out[remark.author]);
                assert_eq!(
                    found,
                    allowed.filter_map(|remark| remark.word.as_deref()).collect(),
                    "seed {seed}, step {step}"
                );
                times_shown += found.len();
                times_kept_out += remarks.len() - found.len();
            }
            _ => remarks.push(Remark { event: person.say(&room, &word).await, author: who, word: Some(word) }),
        }
    }
    assert!(times_shown > 10 && times_kept_out > 10, "seed {seed} shows too little");
}
