use super::*;
use crate::model::job::{JobEnd, JobState};

on_both_databases! {
    async fn jobs_start_in_room_order_and_each_holds_its_conversation_until_it_ends(f) {
        let threaded = |id, sender| {
            let mut event = f.clear(id, sender, &[A]);
            event["content"]["m.relates_to"] = json!({ "rel_type": "m.thread", "event_id": "$root" });
            event
        };
        let events = [
            f.clear("$1", ASKER, &[A]), f.clear("$2", ASKER, &[A]), f.clear("$3", OTHER, &[A]),
            f.clear("$4", ASKER, &[B]), threaded("$5", ASKER), threaded("$6", OTHER),
        ];
        f.push(&events).await;
        let started = f.claim().await;
        assert_eq!(event_ids(&started), ["$1", "$3", "$4", "$5"]);
        f.answer(&started[3]).await;
        f.answer(&started[0]).await;
        assert!(f.claim::<Job>().await.is_empty());
        f.send_all().await;
        assert_eq!(event_ids(&f.claim().await), ["$2", "$6"]);
    }

    async fn a_new_owner_takes_the_work_back_at_once_and_the_old_one_can_write_nothing(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let mut stale = f.claim::<Job>().await.remove(0);
        match Ledger::open(&f.location, rules()).await {
            Ok(replica) => assert!(replica.claim::<Job>(1, f.now).await.unwrap().leased.is_empty()),
            Err(_) => assert!(matches!(f.location, Location::Sqlite(_))),
        }
        let old = f.replace_process().await;
        let mut job = f.claim::<Job>().await.remove(0);

        let (ids, outcome) = (AgentIds { task: Some("t".into()), context: None }, Outcome::ended(JobEnd::Stale));
        assert!(matches!(old.prepare_call(&mut stale, "1", f.now).await, Err(Error::Fenced)));
        f.ledger.prepare_call(&mut job, "1", f.now).await.unwrap();
        for refused in [
            old.never_left(&stale, f.now).await,
            old.task_accepted(&stale, &ids, f.now).await.map(drop),
            old.conclude(&stale, &outcome, &ids, f.now).await,
            old.postpone(stale.lease, f.now, true, "", f.now).await,
        ] {
            assert!(matches!(refused, Err(Error::Fenced)));
        }
        assert_eq!(f.jobs().await, ["$e a2a_prepared"]);
    }

    async fn an_earlier_generation_of_the_same_owner_is_fenced_too(f) {
        f.push(&[f.clear("$e", ASKER, &[A]), f.clear("$running", OTHER, &[A])]).await;
        let mut earlier = f.claim::<Job>().await;
        f.ledger.release_abandoned(Queue::Jobs, &[earlier[1].lease.id].into(), f.now).await.unwrap();
        assert_eq!(event_ids(&f.claim().await), ["$e"]);
        assert!(matches!(f.ledger.prepare_call(&mut earlier[0], "1", f.now).await, Err(Error::Fenced)));
        f.ledger.prepare_call(&mut earlier[1], "1", f.now).await.unwrap();
    }

    async fn a_call_is_prepared_once_and_a_successor_knows_it(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let mut job = f.claim::<Job>().await.remove(0);
        f.ledger.prepare_call(&mut job, "1", f.now).await.unwrap();
        assert!(matches!(f.ledger.prepare_call(&mut job, "1", f.now).await, Err(Error::Fenced)));
        f.replace_process().await;
        let successor = f.claim::<Job>().await.remove(0).work;
        assert_eq!(successor.state, JobState::Prepared);
        assert_eq!(f.column("SELECT a2a_message_id FROM bridge_delegations").await, [successor.mention.a2a_message_id(&successor.mention.matrix_event_id).to_string()]);
    }

    async fn an_answers_parts_go_out_in_order_and_the_end_clears_all_content(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let answer = Outcome { end: JobEnd::Answered, bodies: ["one", "two", "three"].map(Body::plain).into(), files: Vec::new() };
        f.ledger.conclude(&f.claim().await[0], &answer, &AgentIds::default(), f.now).await.unwrap();
        assert_eq!(f.claim::<Outgoing>().await.len(), 1);
        f.replace_process().await;
        assert!(f.audit().await.is_empty());
        assert_eq!(f.send_all().await, ["one", "two", "three"]);
        let content = "SELECT prompt FROM bridge_delegations WHERE prompt IS NOT NULL UNION SELECT content FROM bridge_outbox WHERE content IS NOT NULL";
        assert_eq!(f.column(content).await, [""; 0]);
        f.replace_process().await;
        assert_eq!(f.audit().await[0]["outcome"], "ok");
    }

    async fn each_ghost_has_its_own_transaction_id_and_its_first_device_stays_pinned(f) {
        f.ledger.record_device(&A.parse().unwrap(), Some("FIRST")).await.unwrap();
        f.push(&[f.clear("$e", ASKER, &[A, B])]).await;
        for job in f.claim().await {
            f.answer(&job).await;
        }
        let first = f.claim::<Outgoing>().await;
        assert_ne!(first[0].work.marker, first[1].work.marker);
        f.ledger.record_device(&A.parse().unwrap(), Some("SECOND")).await.unwrap();
        f.replace_process().await;
        let again = f.claim::<Outgoing>().await.remove(0).work;
        assert_eq!((&again.marker, again.first_attempt_at), (&first[0].work.marker, Some(f.now)));
        assert_eq!((again.pinned_device_id.unwrap(), again.device_id.unwrap()), ("FIRST".into(), "SECOND".into()));
    }

    async fn rates_refuse_jobs_and_notices_run_out_but_outcomes_do_not(f) {
        f.limits().room_rate.burst = 15;
        let burst = |sender: &str| Vec::from_iter((0..20).map(|n| f.clear(&format!("${sender}{n}"), sender, &[A])));
        f.push(&[burst(ASKER), burst(OTHER)].concat()).await;
        let jobs = f.jobs().await;
        let counts = ["pending", "sender_rate", "room_rate"].map(|end| jobs.iter().filter(|job| job.ends_with(end)).count());
        assert_eq!((counts, f.send_all().await.len()), ([15, 10, 15], 6));
        let mut failures_told = 0;
        while let Some(job) = f.ledger.claim::<Job>(1, f.now).await.unwrap().leased.pop() {
            f.ledger.conclude(&job, &Outcome::ended(JobEnd::AgentFailed), &AgentIds::default(), f.now).await.unwrap();
            failures_told += f.send_all().await.len();
        }
        assert_eq!(failures_told, 15);
    }
}
