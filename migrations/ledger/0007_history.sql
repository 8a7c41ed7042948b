-- Set for a message, and not for an edit, a reaction or a change of state.
ALTER TABLE bridge_events ADD COLUMN is_post BIGINT NOT NULL DEFAULT 1;

-- What the agent was shown of the room. Only a recap counts what was left out.
ALTER TABLE bridge_delegations ADD COLUMN history_shown BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_delegations ADD COLUMN history_left_out BIGINT;

-- Recaps reach back to this time. It is NULL while the room has been promised that there are none.
ALTER TABLE bridge_rooms ADD COLUMN recaps_from BIGINT DEFAULT 0;
UPDATE bridge_rooms SET recaps_from = NULL;
-- When the room was told that prompts carry history because the operator has chosen so.
ALTER TABLE bridge_rooms ADD COLUMN standing_from BIGINT;

-- The latest `!history on` or `off`. The holder is the room, or a person for their own messages.
CREATE TABLE bridge_history_choices (
    room_id TEXT NOT NULL,
    holder TEXT NOT NULL,
    is_on BIGINT NOT NULL,
    chosen_at BIGINT NOT NULL,
    PRIMARY KEY (room_id, holder)
);

-- Those commands, until they have been checked and copied to the homeserver.
CREATE TABLE bridge_history_requests (
    id INTEGER PRIMARY KEY,
    room_id TEXT NOT NULL,
    sender_mxid TEXT NOT NULL,
    holder TEXT NOT NULL,
    -- JSON, of IDs and times.
    request TEXT NOT NULL,
    due_at BIGINT,
    failures BIGINT NOT NULL DEFAULT 0,
    may_be_hurried BIGINT NOT NULL DEFAULT 1,
    retry_reason TEXT,
    retries TEXT,
    lease_owner BIGINT,
    lease_token BIGINT NOT NULL DEFAULT 0,
    UNIQUE (room_id, sender_mxid, holder)
);
