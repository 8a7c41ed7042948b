-- One counter in every commit made all rooms wait for each other. Each process now counts for itself.
ALTER TABLE bridge_ledger DROP COLUMN used_slots;

-- `retries` is JSON: the failed attempts in a row, by cause. Version 0.1.0 names `lease_generation` in every claim
-- and every write of a worker, so a replica of it that was frozen through the upgrade can do no work.
ALTER TABLE bridge_memberships RENAME COLUMN lease_generation TO lease_token;
ALTER TABLE bridge_memberships RENAME COLUMN setback TO retry_reason;
ALTER TABLE bridge_memberships ADD COLUMN retries TEXT;
ALTER TABLE bridge_cancel_requests RENAME COLUMN lease_generation TO lease_token;
ALTER TABLE bridge_cancel_requests RENAME COLUMN setback TO retry_reason;
ALTER TABLE bridge_cancel_requests ADD COLUMN retries TEXT;
ALTER TABLE bridge_delegations RENAME COLUMN lease_generation TO lease_token;
ALTER TABLE bridge_delegations RENAME COLUMN setback TO retry_reason;
ALTER TABLE bridge_delegations ADD COLUMN retries TEXT;
ALTER TABLE bridge_outbox RENAME COLUMN lease_generation TO lease_token;
ALTER TABLE bridge_outbox RENAME COLUMN setback TO retry_reason;
ALTER TABLE bridge_outbox ADD COLUMN retries TEXT;

-- What a running job's placeholder shows, as JSON. It holds message content, and is cleared with the prompt.
ALTER TABLE bridge_delegations ADD COLUMN placeholder TEXT;

-- The latest pushed event that changed the room's members or their power.
ALTER TABLE bridge_rooms ADD COLUMN members_version TEXT NOT NULL DEFAULT '';

-- NULL until the members of a direct chat have been counted.
ALTER TABLE bridge_memberships ADD COLUMN counted_at BIGINT;
UPDATE bridge_memberships SET counted_at = settled_at;

ALTER TABLE bridge_outbox ADD COLUMN claims BIGINT NOT NULL DEFAULT 0;
UPDATE bridge_outbox SET claims = 1 WHERE first_attempt_at IS NOT NULL AND due_at IS NOT NULL;

-- The files of unsent messages, in pieces that a slow link carries within one statement. It holds message content.
CREATE TABLE bridge_file_chunks (
    marker TEXT NOT NULL,
    place BIGINT NOT NULL,
    job_id BIGINT NOT NULL REFERENCES bridge_delegations ON DELETE CASCADE,
    content TEXT NOT NULL,
    PRIMARY KEY (marker, place)
);
CREATE INDEX bridge_file_chunks_job ON bridge_file_chunks (job_id);
ALTER TABLE bridge_outbox ADD COLUMN file_bytes BIGINT;
INSERT INTO bridge_file_chunks SELECT marker, 0, job_id, file FROM bridge_outbox WHERE file IS NOT NULL;
-- `file` is empty from here on. SQLite cannot drop a column that a check names.
UPDATE bridge_outbox SET file_bytes = LENGTH(RTRIM(file, '=')) * 3 / 4, file = NULL WHERE file IS NOT NULL;

-- A run of envelopes that one room has lost for one cause.
CREATE TABLE bridge_episodes (
    room_id TEXT NOT NULL,
    cause TEXT NOT NULL,
    began_at BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    PRIMARY KEY (room_id, cause)
);
INSERT INTO bridge_episodes SELECT room_id, 'unrecorded', episode_began_at, episode_last_at FROM bridge_rooms
WHERE episode_began_at IS NOT NULL;
ALTER TABLE bridge_rooms DROP COLUMN episode_began_at;
ALTER TABLE bridge_rooms DROP COLUMN episode_last_at;
