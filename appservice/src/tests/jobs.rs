use super::*;
use crate::{
    model::{job::JobState, outgoing::Kind},
    operator::{self, Intervention},
};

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
        let stale = f.claim::<Job>().await.remove(0);
        match Ledger::open(&f.location, &f.key_file).await {
            Ok(replica) => assert!(replica.claim::<Job>(&[stale.lease.id], f.now).await.unwrap().is_empty()),
            Err(_) => assert!(matches!(f.location, Location::Sqlite(_))),
        }
        let old = f.replace_process().await;
        let job = f.claim::<Job>().await.remove(0);

        assert!(f.step_in(&old, &stale, |plan| plan.prepare_call("1")).await.unwrap_err().has_lost_lease());
        f.step(&job, |plan| plan.prepare_call("1")).await;
        assert!(f.step_in(&old, &stale, conclude(JobEnd::Stale)).await.unwrap_err().has_lost_lease());
        old.postpone(&stale.lease, f.now, true, "").await.unwrap();
        old.release(Queue::Jobs, &[stale.lease.id], f.now).await.unwrap();
        assert_eq!((f.jobs().await, f.claim::<Job>().await.len()), (vec!["$e a2a_prepared".to_owned()], 0));
    }

    async fn an_earlier_lease_of_the_same_owner_is_fenced_too(f) {
        f.push(&[f.clear("$e", ASKER, &[A]), f.clear("$running", OTHER, &[A])]).await;
        let earlier = f.claim::<Job>().await;
        f.ledger.release(Queue::Jobs, &[earlier[0].lease.id], f.now).await.unwrap();
        assert_eq!(event_ids(&f.claim().await), ["$e"]);
        assert!(f.try_step(&earlier[0], |plan| plan.prepare_call("1")).await.unwrap_err().has_lost_lease());
        f.step(&earlier[1], |plan| plan.prepare_call("1")).await;
    }

    async fn a_damaged_row_is_handed_out_alone(f) {
        f.push(&[f.clear("$prompt", ASKER, &[A]), f.clear("$row", ASKER, &[B]), f.clear("$sound", OTHER, &[A])]).await;
        f.write("UPDATE bridge_delegations SET prompt = '{' WHERE matrix_event_id = '$prompt'").await.unwrap();
        f.write("UPDATE bridge_delegations SET thread_root = 'no ID' WHERE matrix_event_id = '$row'").await.unwrap();
        let claimed = f.ledger.claim::<Job>(&[1, 2, 3], f.now).await.unwrap();
        let has_prompt = claimed.iter().map(|claimed| claimed.work.as_ref().map(|job| job.turn.prompt.is_some()));
        assert_eq!(Vec::from_iter(has_prompt), [Some(false), None, Some(true)]);
        let ban = f.event("$ban", OTHER, "m.room.member", json!({ "membership": "ban" }));
        f.push(&[with(ban, "state_key", ASKER)]).await;
        assert_eq!(f.jobs().await, ["$prompt asker_removed", "$row pending", "$sound pending"]);
    }

    async fn a_saturated_agent_is_passed_over_but_not_its_cancels(f) {
        f.push(&[f.clear("$running", ASKER, &[A])]).await;
        let running = f.claim::<Job>().await.remove(0);
        f.step(&running, |plan| plan.prepare_call("1").and_then(|()| plan.accept("t", None))).await;
        f.ledger.release(Queue::Jobs, &[running.lease.id], f.now).await.unwrap();
        f.push(&[f.clear("$more", OTHER, &[A, B])]).await;
        let waiting = async |saturated| Vec::from_iter(f.ledger.waiting(Queue::Jobs, saturated, 9).await.unwrap().iter().map(|row| row.id));
        assert_eq!(waiting(&[A]).await, [3]);
        f.push(&[f.event("$x", ASKER, "m.room.redaction", json!({ "redacts": "$running" }))]).await;
        assert_eq!((waiting(&["@agent-a:x !room:x"]).await, waiting(&["ordinary"]).await), (vec![1, 3], vec![1]));
    }

    async fn a_pin_that_fails_holds_up_neither_the_answer_nor_the_conversation(f) {
        Arc::get_mut(&mut f.rules).unwrap().conduct.pin_placeholders = true;
        f.push(&[f.clear("$1", ASKER, &[A])]).await;
        let job = f.claim::<Job>().await.remove(0);
        f.wait(Duration::from_secs(2));
        f.settle(&f.claim().await[0], Delivery::Sent(id("$placeholder"))).await;
        let hanging_pin = f.claim::<ClaimedMessage>().await.remove(0);
        f.answer(&job).await;
        assert_eq!((f.send_all().await, f.jobs().await), (vec!["* the answer".into()], vec!["$1 answered".into()]));
        f.settle(&hanging_pin, Delivery::Done).await;
        assert_eq!(f.claim::<ClaimedMessage>().await[0].work.message.kind, Kind::Unpin);
    }

    async fn an_operator_can_drop_a_reply_which_frees_its_conversation(f) {
        f.push(&[f.clear("$1", ASKER, &[A]), f.clear("$2", ASKER, &[A])]).await;
        let drop_first = async || operator::intervene(&f.ledger, &f.rules.conduct, Intervention::DropReply(1), f.now).await.unwrap();
        assert_eq!(drop_first().await, Some(false));
        f.answer(&f.claim().await[0]).await;
        assert_eq!(drop_first().await, Some(true));
        assert_eq!(f.jobs().await, ["$1 reply_undeliverable", "$2 pending"]);
        assert!(f.send_all().await.is_empty() && event_ids(&f.claim().await) == ["$2"]);
    }

    async fn a_call_is_prepared_once_and_a_successor_knows_it(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let job = f.claim::<Job>().await.remove(0);
        f.step(&job, |plan| plan.prepare_call("1")).await;
        assert!(matches!(f.try_step(&job, |plan| plan.prepare_call("1")).await, Err(RetryReason::Illegal(_))));
        f.replace_process().await;
        let successor = f.claim::<Job>().await.remove(0).work;
        assert_eq!(successor.state, JobState::Prepared { called_at: f.now });
        assert_eq!(f.column("SELECT a2a_message_id FROM bridge_delegations").await, [successor.mention.a2a_message_id(&successor.mention.matrix_event_id).to_string()]);
    }

    async fn an_answers_parts_go_out_in_order_and_the_end_clears_all_content(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let answer = Outcome { end: JobEnd::Answered, bodies: ["one", "two", "three"].map(Body::plain).into(), files: Vec::new() };
        f.step(&f.claim().await[0], |plan| plan.conclude(&answer, &AgentIds::default())).await;
        assert_eq!(f.claim::<ClaimedMessage>().await.len(), 1);
        f.replace_process().await;
        assert!(f.audit().await.is_empty());
        assert_eq!(f.send_all().await, ["one", "two", "three"]);
        let content = "SELECT prompt FROM bridge_delegations WHERE prompt IS NOT NULL UNION SELECT content FROM bridge_outbox WHERE content IS NOT NULL";
        assert_eq!(f.column(content).await, [""; 0]);
        f.replace_process().await;
        assert_eq!(f.audit().await[0]["outcome"], "ok");
    }

    async fn each_ghost_has_its_own_transaction_id_and_its_first_device_stays_pinned(f) {
        ledger::ghosts::save_device(&f.ledger, &id(A), Some("FIRST")).await.unwrap();
        f.push(&[f.clear("$e", ASKER, &[A, B])]).await;
        for job in f.claim().await {
            f.answer(&job).await;
        }
        let first = f.claim::<ClaimedMessage>().await;
        assert_ne!(first[0].work.message.marker, first[1].work.message.marker);
        ledger::ghosts::save_device(&f.ledger, &id(A), Some("SECOND")).await.unwrap();
        f.replace_process().await;
        let again = f.claim::<ClaimedMessage>().await.remove(0).work.message;
        assert_eq!((&again.marker, first[0].work.message.earlier_attempt(Timestamp(0))), (&first[0].work.message.marker, None));
        assert_eq!((again.earlier_attempt(Timestamp(0)), again.device_id.as_deref()), (Some((f.now, Some("FIRST"))), Some("SECOND")));
    }

    async fn rates_refuse_jobs_and_notices_run_out_but_outcomes_do_not(f) {
        f.limits().room_rate.burst = 15;
        let burst = |sender: &str| Vec::from_iter((0..20).map(|n| f.clear(&format!("${sender}{n}"), sender, &[A])));
        f.push(&[burst(ASKER), burst(OTHER)].concat()).await;
        let jobs = f.jobs().await;
        let counts = ["pending", "sender_rate", "room_rate"].map(|end| jobs.iter().filter(|job| job.ends_with(end)).count());
        assert_eq!((counts, f.send_all().await.len()), ([15, 10, 15], 6));
        let mut failures_told = 0;
        while let Some(job) = f.claim_up_to::<Job>(1).await.pop() {
            f.step(&job, conclude(JobEnd::AgentFailed)).await;
            failures_told += f.send_all().await.len();
        }
        assert_eq!(failures_told, 15);
    }
}
