-- The ledger, in the SQL that SQLite and PostgreSQL share. Times are milliseconds since the Unix epoch.
-- Only the columns named prompt, content and file ever hold message content.
--
-- A table with lease columns is a work queue. A row is claimed once due_at has passed, and every
-- later write by its worker must name the same lease_owner and lease_generation. A postponed row may_be_hurried
-- unless the homeserver asked for the wait, and its setback says why it waits.

CREATE TABLE bridge_ledger (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    -- Set by a restore: nothing sent before it starts.
    floor_at BIGINT NOT NULL,
    probed_at BIGINT NOT NULL,
    -- Live envelopes and jobs. Counting them in each commit would slow intake just when it is behind.
    used_slots BIGINT NOT NULL
);
INSERT INTO bridge_ledger VALUES (1, 0, 0, 0);

CREATE TABLE bridge_ghosts (
    ghost_mxid TEXT NOT NULL PRIMARY KEY,
    device_id TEXT,
    -- A hash of the name and avatar that were last set.
    profile TEXT
);

CREATE TABLE bridge_rooms (
    room_id TEXT NOT NULL PRIMARY KEY,
    encrypted_since BIGINT,
    -- The latest pushed event that changed how the room is sealed.
    settings_version TEXT NOT NULL DEFAULT '',
    catch_up_cursor TEXT,
    episode_began_at BIGINT,
    episode_last_at BIGINT,
    refused_at BIGINT,
    welcomed_at BIGINT
);

CREATE TABLE bridge_memberships (
    id INTEGER PRIMARY KEY,
    room_id TEXT NOT NULL REFERENCES bridge_rooms,
    ghost_mxid TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('invited', 'declining', 'joined')),
    inviter_mxid TEXT,
    changed_at BIGINT NOT NULL,
    -- Set once what was said between the invite and the join has been read.
    settled_at BIGINT,
    -- The inviter of a direct chat, and since when it has had a third member.
    direct_with TEXT,
    crowded_at BIGINT,
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    may_be_hurried BIGINT NOT NULL DEFAULT 1,
    setback TEXT,
    lease_owner BIGINT,
    lease_generation BIGINT NOT NULL DEFAULT 0,
    UNIQUE (room_id, ghost_mxid)
);
CREATE INDEX bridge_memberships_due ON bridge_memberships (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX bridge_memberships_ghost ON bridge_memberships (ghost_mxid);

-- When a user of another homeserver was seen to join. Their own server dates the join as it likes.
CREATE TABLE bridge_remote_joins (
    room_id TEXT NOT NULL,
    user_mxid TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (room_id, user_mxid)
);

CREATE TABLE bridge_transactions (
    transaction_id TEXT NOT NULL,
    body_sha256 TEXT NOT NULL,
    received_at BIGINT NOT NULL,
    PRIMARY KEY (transaction_id, body_sha256)
);
CREATE INDEX bridge_transactions_age ON bridge_transactions (received_at);

-- The tombstone of every event taken in, in order of arrival. Its envelope and its jobs go when it does.
CREATE TABLE bridge_events (
    id INTEGER PRIMARY KEY,
    matrix_event_id TEXT NOT NULL UNIQUE,
    room_id TEXT NOT NULL,
    sender_mxid TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    thread_root TEXT,
    replies_to TEXT,
    replaces TEXT,
    retained_from BIGINT NOT NULL
);
CREATE INDEX bridge_events_age ON bridge_events (retained_from);
CREATE INDEX bridge_events_thread ON bridge_events (thread_root, id) WHERE thread_root IS NOT NULL;

CREATE TABLE bridge_encrypted_intake (
    matrix_event_id TEXT NOT NULL PRIMARY KEY REFERENCES bridge_events (matrix_event_id) ON DELETE CASCADE,
    arrival BIGINT NOT NULL,
    room_id TEXT NOT NULL,
    sender_mxid TEXT NOT NULL,
    origin_server_ts BIGINT NOT NULL,
    -- NULL when catch-up found the event.
    transaction_id TEXT,
    intake_fingerprint TEXT NOT NULL,
    session_hash TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('awaiting_key', 'derived', 'denied', 'expired')),
    terminal_reason TEXT,
    received_at BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    attempts BIGINT NOT NULL DEFAULT 0 CHECK (attempts BETWEEN 0 AND 1000),
    next_attempt_at BIGINT NOT NULL,
    -- Set when some targets are admitted and others wait, so that a later attempt is no replay.
    index_recorded_at BIGINT,
    CHECK ((state = 'awaiting_key') = (terminal_reason IS NULL))
);
CREATE INDEX bridge_encrypted_intake_live ON bridge_encrypted_intake (room_id, arrival) WHERE terminal_reason IS NULL;

-- Kept for good, as the keys are.
CREATE TABLE bridge_megolm_indexes (
    room_id TEXT NOT NULL,
    session_hash TEXT NOT NULL,
    -- JSON: inclusive ranges.
    seen TEXT NOT NULL,
    PRIMARY KEY (room_id, session_hash)
);

CREATE TABLE bridge_delegations (
    id INTEGER PRIMARY KEY,
    matrix_event_id TEXT NOT NULL REFERENCES bridge_events (matrix_event_id) ON DELETE CASCADE,
    ghost_mxid TEXT NOT NULL,
    room_id TEXT NOT NULL,
    sender_mxid TEXT NOT NULL,
    thread_root TEXT,
    conversation TEXT NOT NULL,
    arrived_as TEXT NOT NULL CHECK (arrived_as IN ('clear', 'encrypted')),
    target_fingerprint TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN (
        'pending', 'a2a_prepared', 'awaiting_task', 'awaiting_input', 'reply_pending',
        'delivered', 'denied', 'ambiguous', 'dead'
    )),
    prompt TEXT,
    agent_version TEXT,
    a2a_message_id TEXT,
    a2a_context_id TEXT,
    a2a_task_id TEXT,
    reply_event_id TEXT,
    terminal_stage TEXT,
    terminal_reason TEXT,
    origin_server_ts BIGINT NOT NULL,
    received_at BIGINT NOT NULL,
    -- Moved forward by the time spent waiting for input, which does not count against the task.
    called_at BIGINT,
    -- Each question ends a turn. A turn has at most one placeholder.
    turn BIGINT NOT NULL DEFAULT 0,
    turn_began_at BIGINT NOT NULL,
    asked_at BIGINT,
    question_sent_at BIGINT,
    -- The agent's own name for its latest question.
    question_id TEXT,
    -- How many mention-free messages in a row led up to this one.
    follow_ups BIGINT NOT NULL,
    ended_at BIGINT,
    -- NULL while the job waits for its conversation or for its reply to be sent.
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    may_be_hurried BIGINT NOT NULL DEFAULT 1,
    setback TEXT,
    lease_owner BIGINT,
    lease_generation BIGINT NOT NULL DEFAULT 0,
    UNIQUE (matrix_event_id, ghost_mxid),
    CHECK ((state IN ('delivered', 'denied', 'ambiguous', 'dead')) = (ended_at IS NOT NULL)),
    CHECK ((state IN ('pending', 'a2a_prepared', 'awaiting_task', 'awaiting_input')) = (terminal_reason IS NULL)),
    CHECK ((terminal_reason IS NULL) = (prompt IS NOT NULL)),
    CHECK (state <> 'a2a_prepared' OR a2a_message_id IS NOT NULL),
    CHECK (state NOT IN ('awaiting_task', 'awaiting_input') OR a2a_task_id IS NOT NULL)
);
CREATE INDEX bridge_delegations_due ON bridge_delegations (due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX bridge_delegations_live ON bridge_delegations (room_id) WHERE ended_at IS NULL;
CREATE INDEX bridge_delegations_turn ON bridge_delegations (conversation, id) WHERE ended_at IS NULL;
CREATE INDEX bridge_delegations_trouble ON bridge_delegations (id) WHERE state IN ('ambiguous', 'dead');
CREATE INDEX bridge_delegations_latest ON bridge_delegations (conversation, id);

-- What is to be told to a job's agent, under the job's lease and at most once.
CREATE TABLE bridge_delegation_controls (
    id INTEGER PRIMARY KEY,
    job_id BIGINT NOT NULL REFERENCES bridge_delegations ON DELETE CASCADE,
    matrix_event_id TEXT NOT NULL,
    kind TEXT NOT NULL CHECK (kind IN ('cancel', 'continue')),
    state TEXT NOT NULL CHECK (state IN ('pending', 'a2a_prepared', 'done', 'ambiguous', 'dropped')),
    arrived_as TEXT NOT NULL CHECK (arrived_as IN ('clear', 'encrypted')),
    prompt TEXT,
    received_at BIGINT NOT NULL,
    UNIQUE (job_id, matrix_event_id),
    CHECK ((prompt IS NOT NULL) = (kind = 'continue' AND state IN ('pending', 'a2a_prepared')))
);
CREATE INDEX bridge_delegation_controls_event ON bridge_delegation_controls (matrix_event_id);

-- A cancel by someone other than the asker, until their power level has been read.
CREATE TABLE bridge_cancel_requests (
    id INTEGER PRIMARY KEY,
    matrix_event_id TEXT NOT NULL REFERENCES bridge_events (matrix_event_id) ON DELETE CASCADE,
    room_id TEXT NOT NULL,
    sender_mxid TEXT NOT NULL,
    target_event_id TEXT NOT NULL,
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    may_be_hurried BIGINT NOT NULL DEFAULT 1,
    setback TEXT,
    lease_owner BIGINT,
    lease_generation BIGINT NOT NULL DEFAULT 0,
    UNIQUE (room_id, sender_mxid, target_event_id)
);

CREATE TABLE bridge_conversations (
    conversation TEXT NOT NULL PRIMARY KEY,
    room_id TEXT NOT NULL,
    target_fingerprint TEXT NOT NULL,
    a2a_context_id TEXT NOT NULL,
    began_at BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    -- The latest asker, for as long as they are known to have stayed in the room.
    asker_mxid TEXT
);
CREATE INDEX bridge_conversations_asker ON bridge_conversations (room_id, asker_mxid);

-- Everything that a ghost says, as plaintext until it is sent. A job's rows go out in order.
CREATE TABLE bridge_outbox (
    id INTEGER PRIMARY KEY,
    -- The Matrix transaction ID, and the marker beside the content.
    marker TEXT NOT NULL UNIQUE,
    job_id BIGINT REFERENCES bridge_delegations ON DELETE CASCADE,
    room_id TEXT NOT NULL,
    ghost_mxid TEXT NOT NULL,
    turn BIGINT NOT NULL,
    kind TEXT NOT NULL CHECK (kind IN (
        'status', 'progress', 'question', 'remark', 'outcome', 'sequel',
        'pin', 'unpin', 'arm', 'disarm', 'welcome', 'notice', 'refusal'
    )),
    content TEXT,
    -- Base64.
    file TEXT,
    triggered_at BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    first_attempt_at BIGINT,
    pinned_device_id TEXT,
    event_id TEXT,
    -- The homeserver's name for an armed delayed event, until it is disarmed.
    delay_id TEXT,
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    may_be_hurried BIGINT NOT NULL DEFAULT 1,
    setback TEXT,
    lease_owner BIGINT,
    lease_generation BIGINT NOT NULL DEFAULT 0,
    CHECK ((content IS NULL) = (due_at IS NULL)),
    CHECK (content IS NOT NULL OR file IS NULL)
);
CREATE INDEX bridge_outbox_due ON bridge_outbox (due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX bridge_outbox_job ON bridge_outbox (job_id, id);
CREATE INDEX bridge_outbox_welcome ON bridge_outbox (room_id) WHERE kind = 'welcome' AND due_at IS NOT NULL;
CREATE INDEX bridge_outbox_armed ON bridge_outbox (id) WHERE delay_id IS NOT NULL;

CREATE TABLE bridge_rate_limits (
    bucket TEXT NOT NULL PRIMARY KEY,
    -- In microseconds: when the bucket will be full again.
    full_at BIGINT NOT NULL
);

-- Counted only where there is a budget. Days are since the Unix epoch, by UTC.
CREATE TABLE bridge_budgets (
    room_id TEXT NOT NULL,
    ghost_mxid TEXT NOT NULL,
    day BIGINT NOT NULL,
    used BIGINT NOT NULL,
    PRIMARY KEY (room_id, ghost_mxid, day)
);

-- Ended jobs that an operator has looked at. A job's own row cannot change once it has ended.
CREATE TABLE bridge_dismissals (
    job_id BIGINT NOT NULL PRIMARY KEY REFERENCES bridge_delegations ON DELETE CASCADE
);

-- Records wait here, from the commit that they describe until they are written out.
CREATE TABLE bridge_audit (
    id INTEGER PRIMARY KEY,
    record TEXT NOT NULL
);
