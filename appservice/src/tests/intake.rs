use super::*;
use crate::model::room::{MembershipState, RoomGhost};

on_both_databases! {
    async fn a_transaction_leaves_jobs_envelopes_and_tombstones(f) {
        let reaction = f.event("$reaction", ASKER, "m.reaction", json!({}));
        let events = [f.clear("$clear", ASKER, &[A, B, "@agent-absent:x"]), f.encrypted("$sealed", ASKER), f.clear("$talk", ASKER, &[OTHER]), reaction];
        f.push(&events).await;
        f.push(&[f.clear("$own-clear", A, &[B]), f.encrypted("$own-sealed", A)]).await;
        f.replace_process().await;
        assert_eq!(f.jobs().await, ["$clear pending", "$clear pending"]);
        assert_eq!(f.envelopes().await, ["$sealed awaiting_key"]);
        assert_eq!(f.column("SELECT matrix_event_id FROM bridge_events").await.len(), 6);
    }

    async fn the_same_id_and_hash_is_a_no_op(f) {
        for event in ["$first", "$second"] {
            let events = parsed(&[f.encrypted(event, ASKER)]);
            f.recorder().record_push(&Push { id: "1".into(), body_sha256: "same".into(), events }, f.now).await.unwrap();
        }
        assert_eq!(f.envelopes().await, ["$first awaiting_key"]);
    }

    async fn an_event_that_returns_changed_is_audited_but_one_that_returns_redacted_is_not(f) {
        let event = f.encrypted("$e", ASKER);
        f.push(&[event.clone(), with(event.clone(), "content", json!({}))]).await;
        assert!(f.audit().await.is_empty());
        for (key, value) in [("room_id", json!("!second")), ("sender", json!(OTHER)), ("type", json!("m.room.message")), ("origin_server_ts", json!(1))] {
            f.push(&[with(event.clone(), key, value)]).await;
        }
        let schemas: Vec<_> = f.audit().await.into_iter().map(|record| record["audit_schema"].clone()).collect();
        assert_eq!(schemas, ["fgentic.appservice_transaction.v1"; 4]);
        assert_eq!(f.envelopes().await, ["$e awaiting_key"]);
    }

    async fn envelopes_and_jobs_share_the_room_bound_and_then_the_global_one(f) {
        (f.limits().room_capacity, f.limits().global_capacity) = (2, 3);
        let elsewhere = |event| with(event, "room_id", "!second");
        f.push(&[f.clear("$1", ASKER, &[A]), f.encrypted("$2", ASKER), f.encrypted("$3", ASKER), f.clear("$4", ASKER, &[A])]).await;
        f.push(&[elsewhere(f.encrypted("$5", ASKER)), elsewhere(f.encrypted("$6", ASKER)), elsewhere(f.clear("$7", ASKER, &[A]))]).await;
        assert_eq!(f.envelopes().await, ["$2 awaiting_key", "$3 room_capacity", "$5 awaiting_key", "$6 global_capacity"]);
        assert_eq!(f.jobs().await, ["$1 pending", "$4 room_capacity", "$7 global_capacity"]);
    }

    async fn a_commit_that_is_dropped_at_any_point_lands_whole_or_not_at_all(f) {
        for n in 0..60 {
            let events = [f.encrypted(&format!("${n}a"), ASKER), f.encrypted(&format!("${n}b"), ASKER)];
            let mut push = Box::pin(f.push(&events));
            for _ in 0..n {
                if futures_util::poll!(&mut push).is_ready() {
                    break;
                }
                tokio::time::sleep(Duration::from_micros(1)).await;
            }
        }
        let landed = f.envelopes().await.len();
        assert!(landed % 2 == 0 && (2..120).contains(&landed), "{landed}");
        assert_eq!(f.column("SELECT matrix_event_id FROM bridge_events").await.len(), landed);
    }

    async fn concurrent_transactions_cannot_overfill_a_room(f) {
        f.limits().room_capacity = 5;
        let events: Vec<_> = (0..20).map(|n| [f.encrypted(&format!("${n}"), ASKER)]).collect();
        futures_util::future::join_all(events.iter().map(|events| f.push(events))).await;
        assert_eq!(f.live_envelopes().await.len(), 5);
    }

    async fn catch_up_pauses_at_the_bound_and_only_it_moves_the_cursor(f) {
        f.limits().room_capacity = 1;
        f.write("UPDATE bridge_rooms SET catch_up_cursor = 'start'").await.unwrap();
        let page = [f.encrypted("$1", ASKER), f.encrypted("$2", ASKER)];
        f.push(&page[..1]).await;
        assert!(!f.catch_up(&page).await);
        assert_eq!(f.read(ledger::rooms::cursor(&room())).await.unwrap(), "start");
        f.open(f.envelope("$1").await, 0, &[]).await;
        assert!(f.catch_up(&page).await);
        assert_eq!(f.read(ledger::rooms::cursor(&room())).await.unwrap(), "end");
        assert_eq!(f.envelopes().await, ["$1 opened", "$2 awaiting_key"]);
    }

    async fn catch_up_takes_as_much_of_a_page_as_fits_and_denies_none(f) {
        (f.limits().room_capacity, f.limits().global_capacity) = (4, 3);
        let page = ["$1", "$2", "$3", "$4", "$5"].map(|id| f.encrypted(id, ASKER));
        f.push(&[f.encrypted("$2", ASKER)]).await;
        assert!(!f.catch_up(&page).await);
        assert_eq!(f.envelopes().await, ["$2 awaiting_key", "$1 awaiting_key", "$3 awaiting_key"]);
    }

    async fn nothing_stale_runs(f) {
        let ancient = [f.clear("$ancient", ASKER, &[A]), f.encrypted("$ancient-sealed", ASKER)];
        f.wait(Duration::from_hours(47));
        let stale = f.clear("$stale", ASKER, &[A]);
        f.wait(Duration::from_mins(61));
        f.push(&ancient).await;
        f.push(&[stale]).await;
        assert_eq!(f.jobs().await, ["$ancient too_old", "$stale stale"]);
        assert_eq!(f.envelopes().await, ["$ancient-sealed too_old"]);
        assert_eq!(f.audit().await.len(), 3);
        let notices = f.send_all().await;
        assert!(notices.len() == 3 && notices.iter().all(|notice| notice.contains("please ask again")), "{notices:?}");
    }

    async fn retention_removes_what_has_ended_and_nothing_that_could_run_again(f) {
        let postdated = with(f.clear("$postdated", OTHER, &[B]), "origin_server_ts", f.now.0 + 86_400_000);
        f.push(&[f.clear("$done", ASKER, &[A]), postdated.clone(), f.encrypted("$live", ASKER)]).await;
        for job in f.claim().await {
            f.answer(&job).await;
        }
        f.send_all().await;
        f.wait(Duration::from_hours(49));
        f.purge().await;
        assert_eq!(f.column("SELECT transaction_id FROM bridge_transactions").await, [""; 0]);
        f.push(&[postdated]).await;
        assert_eq!(f.jobs().await, ["$postdated answered"]);
        assert_eq!(f.envelopes().await, ["$live awaiting_key"]);
    }

    async fn by_default_a_user_of_another_server_can_neither_invite_nor_invoke(f) {
        for (id, inviter) in [("local", ASKER), ("remote", "@asker:x.evil")] {
            let invite = f.event(&format!("${id}"), inviter, "m.room.member", json!({ "membership": "invite" }));
            f.push(&[with(with(invite, "state_key", A), "room_id", format!("!{id}"))]).await;
        }
        let states: Vec<_> = f.claim::<RoomGhost>().await.iter().map(|invitation| invitation.work.state).collect();
        assert_eq!(states, [MembershipState::Invited, MembershipState::Declining]);
        f.push(&[f.clear("$e", "@asker:x.evil", &[A])]).await;
        assert_eq!(f.jobs().await, ["$e sender_not_allowed"]);
    }

    async fn json_that_a_parser_cannot_read_back_fails_no_transaction_and_no_claim(f) {
        let nested = (0..125).fold(json!(1), |inner, _| json!({ "a": inner }));
        for (id, file) in [("$deep", nested), ("$raw", json!({ "!": 1, "key": { "!": 1, "$serde_json::private::RawValue": 1 } }))] {
            let mut event = f.clear(id, if id == "$raw" { ASKER } else { OTHER }, &[A]);
            (event["content"]["msgtype"], event["content"]["file"]) = (json!("m.file"), file);
            f.push(&[event]).await;
        }
        let jobs = f.claim::<Job>().await;
        assert!(jobs.len() == 2 && jobs.iter().all(|job| job.work.turn.prompt.is_some()));
    }

    async fn talk_in_a_large_room_with_a_direct_invite_is_dropped_unannounced_once_it_is_counted(f) {
        let elsewhere = |event| with(event, "room_id", "!large");
        let invite = f.event("$invite", ASKER, "m.room.member", json!({ "membership": "invite", "is_direct": true }));
        f.push(&[elsewhere(with(invite, "state_key", A)), elsewhere(f.clear("$early", OTHER, &[]))]).await;
        crate::intake::rooms::note_member_count(&f.ledger, &f.rules, &id("!large"), 50, f.now).await.unwrap();
        f.push(&[elsewhere(f.clear("$later", OTHER, &[]))]).await;
        f.wait(Duration::from_mins(1));
        assert_eq!((f.jobs().await, f.send_all().await), (vec!["$early not_direct".to_owned()], vec![]));
    }

    async fn the_database_itself_refuses_bad_states_and_keys(f) {
        f.push(&[f.clear("$live", ASKER, &[A, B]), f.clear("$denied", "@u:y", &[A]), f.encrypted("$sealed", ASKER)]).await;
        for statement in [
            "UPDATE bridge_encrypted_intake SET state = 'lost', terminal_reason = 'x'",
            "UPDATE bridge_encrypted_intake SET intake_fingerprint = 'other'",
            "UPDATE bridge_encrypted_intake SET attempts = 1001",
            "UPDATE bridge_encrypted_intake SET matrix_event_id = '$unrecorded'",
            "UPDATE bridge_delegations SET state = 'running' WHERE ended_at IS NULL",
            "UPDATE bridge_delegations SET target_fingerprint = 'other' WHERE ended_at IS NULL",
            "UPDATE bridge_delegations SET ghost_mxid = 'same' WHERE ended_at IS NULL",
            "UPDATE bridge_delegations SET state = 'dead', terminal_reason = 'x', ended_at = 1 WHERE ended_at IS NULL",
            "UPDATE bridge_delegations SET state = 'pending', terminal_reason = NULL, ended_at = NULL, prompt = '{}'",
        ] {
            let refusal = f.write(statement).await.unwrap_err().to_lowercase();
            assert!(refusal.contains("constraint") || refusal.contains("cannot change"), "{statement}: {refusal}");
        }
    }
}
