#![allow(clippy::unit_arg)]

use super::*;
use crate::model::{
    Private,
    placeholder::{Placeholder, StatusLine},
};

impl Fixture {
    /// Pushes the event, answers whatever it starts, and returns all that is then said.
    async fn exchange(&mut self, event: Value) -> Vec<String> {
        self.push(&[event]).await;
        for job in self.claim().await {
            self.answer(&job).await;
        }
        self.wait(Duration::from_secs(5));
        self.send_all().await
    }

    async fn keep_context(&self, job: &Leased<Job>) {
        self.step(job, |plan| Ok(plan.keep_context("c", self.now))).await;
    }

    async fn running_job(&self) -> Leased<Job> {
        self.push(&[self.clear("$e", ASKER, &[A])]).await;
        let job = self.claim::<Job>().await.remove(0);
        self.step(&job, |plan| plan.prepare_call("1")).await;
        self.step(&job, |plan| plan.accept("t", None)).await;
        job
    }
}

on_both_databases! {
    async fn a_loop_of_follow_ups_ends_at_the_cap_with_one_notice_until_a_mention(f) {
        f.exchange(f.in_thread("$mention", &[A])).await;
        let mut said = Vec::new();
        for n in 0..55 {
            said.extend(f.exchange(f.in_thread(&format!("${n}"), &[])).await);
        }
        assert_eq!(said[..50], ["the answer"; 50]);
        assert!(said.len() == 51 && said[50].contains("Mention it to go on"));
        f.exchange(f.in_thread("$again", &[A])).await;
        assert_eq!(f.exchange(f.in_thread("$resumed", &[])).await, ["the answer"]);
    }

    async fn a_quick_answer_has_no_placeholder_and_a_slow_one_has_it_after_two_seconds(f) {
        assert_eq!(f.exchange(f.clear("$quick", ASKER, &[A])).await, ["the answer"]);
        let job = f.running_job().await;
        f.wait(Duration::from_millis(1_999));
        assert!(f.send_all().await.is_empty());
        f.wait(Duration::from_millis(1));
        assert!(f.send_all().await[0].starts_with("Working"));
        f.wait(Duration::from_secs(59));
        f.answer(&job).await;
        assert_eq!(f.send_all().await, ["* the answer", "Your request has finished; see above."]);
    }

    async fn edits_coalesce_and_slow_down_but_never_stop(f) {
        let (job, began) = (f.running_job().await, f.now);
        let mut sent_at = Vec::new();
        for n in 0..700u32 {
            f.wait(Duration::from_millis(100).max(f.now.since(began) / 40));
            f.step(&job, |plan| Ok(plan.show(Placeholder { draft: Private(n.to_string()), ..Placeholder::default() }))).await;
            sent_at.extend(f.send_all().await.iter().map(|_| f.now));
        }
        let gaps: Vec<_> = sent_at.windows(2).map(|pair| pair[1].since(pair[0])).collect();
        assert!(gaps.iter().all(|gap| *gap >= Duration::from_secs(1)) && gaps[50] > gaps[0] * 10);
        assert!(gaps.len() < 500 && sent_at.last() == Some(&f.now));
    }

    async fn progress_that_comes_and_goes_is_paced_like_any_edit(f) {
        let job = f.running_job().await;
        let mut edits = 0;
        for line in [StatusLine::Progress(Private("busy".into())), StatusLine::Working].into_iter().cycle().take(100) {
            f.wait(Duration::from_millis(100));
            f.step(&job, |plan| Ok(plan.show(Placeholder { line, ..Placeholder::default() }))).await;
            edits += f.send_all().await.len();
        }
        assert!((10..=15).contains(&edits), "{edits}");
    }

    async fn a_control_is_prepared_once_and_only_under_the_jobs_lease(f) {
        let stale = f.running_job().await;
        let cross = json!({ "m.relates_to": { "rel_type": "m.annotation", "event_id": "$e", "key": "❌\u{fe0f}" } });
        f.push(&[f.event("$x1", ASKER, "m.reaction", cross.clone()), f.event("$x2", ASKER, "m.reaction", cross)]).await;
        let old = f.replace_process().await;
        let job = f.claim::<Job>().await.remove(0);
        let prepare = |plan: &mut JobPlan| plan.prepare_control(&id("$x1"));
        assert!(f.step_in(&old, &stale, prepare).await.unwrap_err().has_lost_lease());
        f.step(&job, prepare).await;
        assert!(matches!(f.try_step(&job, prepare).await, Err(RetryReason::Illegal(_))));
        assert_eq!(f.column("SELECT state FROM bridge_delegation_controls").await, ["a2a_prepared"]);
    }

    async fn what_was_written_before_a_question_went_out_is_no_answer_to_it(f) {
        let (job, early) = (f.running_job().await, f.clear("$early", ASKER, &[A]));
        f.wait(Duration::from_secs(3));
        f.step(&job, |plan| plan.ask(&question("Shall I?"), Duration::from_mins(10))).await;
        f.push(&[f.clear("$unasked", ASKER, &[A])]).await;
        assert_eq!(f.send_all().await, ["Shall I?\n\nTo answer, reply to this message."]);
        f.push(&[early, f.clear("$answer", ASKER, &[A])]).await;
        assert_eq!(f.column("SELECT matrix_event_id FROM bridge_delegation_controls").await, ["$answer"]);
        assert_eq!(f.jobs().await, ["$e awaiting_input", "$unasked pending", "$early pending"]);
    }

    async fn a_call_under_way_does_not_undo_forget(f) {
        f.push(&[f.clear("$e", ASKER, &[A])]).await;
        let job = f.claim::<Job>().await.remove(0);
        f.step(&job, |plan| plan.prepare_call("1")).await;
        f.wait(Duration::from_secs(1));
        f.push(&[f.event("$forget", ASKER, "m.room.message", json!({ "msgtype": "m.text", "body": "!forget a" }))]).await;
        f.keep_context(&job).await;
        assert!(f.read(ledger::conversations::context(&job.work)).await.is_none());
    }

    async fn a_context_is_as_old_as_the_oldest_message_that_it_quotes(f) {
        let (job, long_ago) = (f.running_job().await, f.now - Duration::from_hours(1));
        f.keep_context(&job).await;
        f.step(&job, |plan| Ok(plan.quote(long_ago, None))).await;
        f.keep_context(&job).await;
        assert_eq!(f.read(ledger::conversations::context(&job.work)).await.unwrap().began_at, long_ago);
    }

    async fn a_welcome_that_the_room_refuses_is_posted_once_the_power_levels_change(f) {
        let state = |event: Value, key: &str| with(with(event, "state_key", key), "room_id", "!new");
        f.push(&[state(f.event("$join", A, "m.room.member", json!({ "membership": "join" })), A)]).await;
        f.settle(&f.claim().await[0], Delivery::Impossible).await;
        f.wait(Duration::from_secs(1));
        f.push(&["$voiced", "$again"].map(|id| state(f.event(id, ASKER, "m.room.power_levels", json!({})), ""))).await;
        assert!(matches!(&f.send_all().await[..], [welcome] if welcome.contains("decrypts")));
    }

    async fn a_ghost_that_rejoins_before_its_welcome_is_sent_welcomes_once(f) {
        let member = |n: usize, membership: &str| {
            let event = f.event(&format!("${n}"), ASKER, "m.room.member", json!({ "membership": membership }));
            with(with(event, "state_key", A), "room_id", "!new")
        };
        f.push(&[member(1, "join"), member(2, "leave"), member(3, "join")]).await;
        assert_eq!(f.send_all().await.len(), 1);
    }

    async fn a_remote_join_is_dated_by_when_it_was_seen(f) {
        let join = with(f.event("$join", "@u:y", "m.room.member", json!({ "membership": "join" })), "state_key", "@u:y");
        f.push(&[with(join, "origin_server_ts", 1)]).await;
        assert_eq!(f.read(ledger::conversations::seen_joining(&room(), &id("@u:y"))).await, Some(f.now));
    }

    async fn an_edit_of_an_edit_runs_nothing(f) {
        let edit = |id: &str, original: &str| {
            let relation = json!({ "rel_type": "m.replace", "event_id": original });
            f.event(id, ASKER, "m.room.message", json!({ "m.new_content": addressed(&[A]), "m.relates_to": relation }))
        };
        f.push(&[f.clear("$e", ASKER, &[A]), edit("$first", "$e"), edit("$second", "$first")]).await;
        assert_eq!(f.jobs().await, ["$e pending"]);
    }

    async fn a_late_push_does_not_undo_a_later_join(f) {
        let kick = with(f.event("$kick", ASKER, "m.room.member", json!({ "membership": "leave" })), "state_key", A);
        f.push(&[with(kick.clone(), "origin_server_ts", f.now.0 - 1)]).await;
        assert_eq!(f.read(ledger::rooms::facts(&room())).await.ghosts.len(), 2);
        f.push(&[with(kick, "event_id", "$later")]).await;
        assert_eq!(f.read(ledger::rooms::facts(&room())).await.ghosts.len(), 1);
    }

    async fn after_a_restore_a_resumed_tasks_answer_is_looked_for_before_it_is_sent(f) {
        ledger::ghosts::save_device(&f.ledger, &id(A), Some("DEVICE")).await.unwrap();
        let job = f.running_job().await;
        f.wait(Duration::from_secs(1));
        assert_eq!(crate::rollback::set_floor(&f.ledger, &f.rules.conduct, f.now, f.now).await.unwrap(), 0);
        f.answer(&job).await;
        let answer = f.claim::<ClaimedMessage>().await.remove(0).work.message;
        assert!(matches!(answer.earlier_attempt(Timestamp(0)), Some((_, None))));
    }
}
