//! What Sotto asks of the homeserver, and what it spares it.

use sotto_tests::{
    eventually, installation::DELEGATION, pause, person::mention, process::free_port, proxy::Fault, world::World,
};

use crate::scrape;

#[tokio::test]
async fn small_talk_costs_no_request_and_an_answer_three() {
    let metrics = format!("127.0.0.1:{}", free_port());
    let w = World::with(&[("crypto_metrics_listen", &metrics)]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    // For the backup of the new keys.
    pause(4).await;
    let openings = async || {
        let metrics = scrape(&format!("http://{metrics}/metrics")).await;
        let mut lines = metrics.lines();
        let count = lines.find_map(|line| line.strip_prefix(r#"sotto_crypto_calls_total{call="open",code="Ok"} "#));
        count.unwrap().parse::<u32>().unwrap()
    };
    w.homeserver.forget();
    w.sotto.envelope_reaches(&owner.say(&room, "only chatting").await, "derived").await;
    assert_eq!(w.homeserver.seen("user_id").len(), 0);

    let before = openings().await;
    w.answered(&owner, &room, "again").await;
    // A slow machine may add typing and a placeholder.
    assert_eq!(["/sync", "/members", "/keys/", "/state/"].map(|path| w.homeserver.seen(path).len()), [1, 1, 0, 0]);
    assert_eq!(openings().await, before + 2, "one peek, and one authentication");
}

#[tokio::test]
async fn mentions_that_start_no_job_cost_no_read_of_the_members() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    w.homeserver.forget();
    for _ in 0..7 {
        let mut notice = mention(&w.ghost, "/say-never");
        notice["msgtype"] = "m.notice".into();
        w.sotto.envelope_reaches(&owner.post(&room, notice).await, "derived").await;
    }
    assert_eq!(w.homeserver.seen("/members").len(), 0);
}

#[tokio::test]
async fn steady_pushes_do_not_hide_a_homeserver_that_cannot_be_reached() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let _outage = w.homeserver.inject("/_matrix/", Fault::outage());
    let is_seen = async || {
        owner.say(&room, "still pushing").await;
        scrape(&w.sotto.metrics_url).await.contains(r#"sotto_neighbour_up{neighbour="homeserver"} 0"#)
    };
    eventually("the outage to be seen", is_seen).await;
}

#[tokio::test]
async fn nothing_is_fetched_again_until_the_sidecar_is_back() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.sotto.sidecar.kill();
    let asked = owner.mention(&room, &w.ghost, "/say-kept").await;
    w.sotto.envelope_reaches(&asked, "awaiting_key").await;
    w.sotto.appservice.kill();
    w.sotto.appservice.start();
    w.sotto.appservice.logs("need `sotto-crypto serve`").await;
    w.homeserver.forget();
    for _ in 0..3 {
        w.sotto.envelope_reaches(&owner.say(&room, "more").await, "awaiting_key").await;
        pause(1).await;
    }
    assert_eq!(w.homeserver.seen("/event/").len(), 0);
    w.sotto.sidecar.start();
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "ok");
}
