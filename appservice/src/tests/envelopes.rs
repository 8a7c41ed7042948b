use super::*;
use crate::model::envelope::due;

impl Fixture {
    async fn due_envelopes(&self) -> Vec<String> {
        let (batch, _) = due(self.live_envelopes().await, 100, self.now);
        batch.iter().map(|envelope| envelope.matrix_event_id.to_string()).collect()
    }

    /// How many notices one more expired envelope causes.
    async fn expire(&self, id: &str) -> usize {
        self.push(&[self.encrypted(id, ASKER)]).await;
        self.derive(unopened(self.envelope(id).await, Next::End(EnvelopeEnd::KeyNeverArrived))).await;
        self.send_all().await.len()
    }
}

on_both_databases! {
    async fn derivation_frees_the_envelopes_slot_and_admits_jobs_under_the_bound(f) {
        f.limits().room_capacity = 1;
        f.push(&[f.encrypted("$e", ASKER)]).await;
        f.open(f.envelope("$e").await, 0, &[A, B]).await;
        assert_eq!(f.envelopes().await, ["$e opened"]);
        assert_eq!(f.jobs().await, ["$e pending", "$e room_capacity"]);
        assert_eq!((f.audit().await.len(), f.send_all().await.len()), (1, 1));
    }

    async fn a_repeated_derivation_is_no_replay_but_a_repeated_index_is(f) {
        f.push(&[f.encrypted("$e", ASKER), f.encrypted("$copy", ASKER), f.encrypted("$other-session", OTHER)]).await;
        let envelope = f.envelope("$e").await;
        f.open(envelope.clone(), 7, &[A]).await;
        f.open(envelope, 7, &[A, B]).await;
        f.wait(Duration::from_mins(1));
        f.open(f.envelope("$copy").await, 7, &[A]).await;
        f.open(f.envelope("$other-session").await, 7, &[A]).await;
        assert_eq!(f.envelopes().await, ["$e opened", "$copy replay", "$other-session opened"]);
        assert_eq!(f.jobs().await, ["$e pending", "$other-session pending"]);
    }

    async fn two_replicas_that_open_one_envelope_for_different_targets_see_no_replay(f) {
        f.push(&[f.encrypted("$e", ASKER)]).await;
        let envelope = f.envelope("$e").await;
        let mut first = f.opened(envelope.clone(), 0, &[A]).await;
        first.finding.next = Next::AwaitKey;
        f.derive(first).await;
        f.open(envelope, 0, &[A, B]).await;
        assert_eq!((f.envelopes().await, f.jobs().await.len()), (vec!["$e opened".to_owned()], 2));
    }

    async fn the_replay_record_outlasts_retention(f) {
        f.push(&[f.encrypted("$e", ASKER)]).await;
        f.open(f.envelope("$e").await, 0, &[]).await;
        f.wait(Duration::from_hours(24 * 400));
        f.purge().await;
        f.push(&[f.encrypted("$copy", ASKER)]).await;
        f.open(f.envelope("$copy").await, 0, &[A]).await;
        assert_eq!(f.envelopes().await, ["$copy replay"]);
    }

    async fn a_keyless_envelope_holds_back_only_its_own_sender_and_for_two_seconds(f) {
        f.push(&[f.encrypted("$keyless", ASKER), f.encrypted("$same", ASKER), f.encrypted("$other", OTHER)]).await;
        f.derive(unopened(f.envelope("$keyless").await, Next::AwaitKey)).await;
        f.wait(Duration::from_millis(1_999));
        assert_eq!(f.due_envelopes().await, ["$other"]);
        f.wait(Duration::from_millis(1));
        assert_eq!(f.due_envelopes().await, ["$same", "$other"]);
    }

    async fn a_key_wakes_its_session_in_arrival_order_and_the_timer_stops_at_the_deadline(f) {
        f.limits().key_wait = Duration::from_secs(10);
        f.push(&[f.encrypted("$z", ASKER), f.encrypted("$other", OTHER), f.encrypted("$a", ASKER)]).await;
        for id in ["$a", "$other", "$z"] {
            f.derive(unopened(f.envelope(id).await, Next::AwaitKey)).await;
        }
        assert!(f.due_envelopes().await.is_empty());
        let session = [f.envelope("$a").await.session_hash].into();
        let mut transaction = f.ledger.begin(&[&room()], f.now).await.unwrap();
        ledger::envelopes::wake(&mut transaction, &room(), Some(&session));
        transaction.commit().await.unwrap();
        assert_eq!(f.due_envelopes().await, ["$z", "$a"]);
        f.wait(Duration::from_secs(10));
        assert_eq!(f.due_envelopes().await.len(), 3);
    }

    async fn an_episode_gets_one_notice_and_ends_after_a_quiet_hour_or_a_day(f) {
        assert_eq!((f.expire("$first").await, f.expire("$second").await), (1, 0));
        f.wait(Duration::from_hours(1));
        assert_eq!(f.expire("$after-quiet").await, 1);
        for n in 1..=48 {
            f.wait(Duration::from_mins(30));
            assert_eq!(f.expire(&format!("${n}")).await, usize::from(n == 48), "{n}");
        }
    }

    async fn an_episode_whose_notice_finds_no_capacity_stays_silent(f) {
        let help = json!({ "msgtype": "m.text", "body": "!help" });
        let refused: Vec<_> = (0..15).map(|n| f.event(&format!("${n}"), &format!("@u{n}:x"), "m.room.message", help.clone())).collect();
        f.push(&refused).await;
        assert_eq!(f.send_all().await.len(), 15);
        assert_eq!(f.expire("$first").await, 0);
        f.wait(Duration::from_mins(10));
        assert_eq!(f.expire("$second").await, 0);
    }
}
