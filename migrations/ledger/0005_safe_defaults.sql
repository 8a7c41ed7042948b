-- Tells which key the content is encrypted under. While it is NULL, the content is plaintext.
ALTER TABLE bridge_ledger ADD COLUMN key_name TEXT;

-- A message that was first claimed by this time may have no row any more, so it is no evidence of a rollback.
ALTER TABLE bridge_ledger ADD COLUMN forgotten_at BIGINT NOT NULL DEFAULT 0;

-- When the latest prompt came whose job has been deleted.
ALTER TABLE bridge_rooms ADD COLUMN used_at BIGINT;
-- When the room was told that no agent works in it.
ALTER TABLE bridge_rooms ADD COLUMN paused_at BIGINT;
-- Set for a room that a ghost made to compare emoji in.
ALTER TABLE bridge_rooms ADD COLUMN is_for_verification BIGINT NOT NULL DEFAULT 0;

ALTER TABLE bridge_outbox ADD COLUMN event_type TEXT NOT NULL DEFAULT 'm.room.message';

-- A room's ID or a person's.
ALTER TABLE bridge_budgets RENAME COLUMN room_id TO holder;
