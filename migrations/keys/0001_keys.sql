-- The key store, in the SQL that SQLite and PostgreSQL share. Only the ghosts' own user IDs are readable in it.

CREATE TABLE sotto_key_store (
    singleton BIGINT NOT NULL PRIMARY KEY CHECK (singleton = 1),
    -- The keys that seal the records and hash their names, themselves sealed under store.key.
    cipher BYTEA,
    -- Lets sidecars tell that they have the same recovery key.
    recovery_key_name TEXT,
    -- Seconds since the Unix epoch. Nothing is sent on an Olm session from before the latest restore.
    restored_at BIGINT
);
INSERT INTO sotto_key_store (singleton) VALUES (1);

-- One device of one ghost. Every write to its records must name the current epoch.
CREATE TABLE sotto_devices (
    device BIGINT NOT NULL PRIMARY KEY,
    ghost_mxid TEXT NOT NULL,
    -- Zero for the device in use. A recovery sets it to the row's own number.
    set_aside BIGINT NOT NULL,
    owner BIGINT,
    epoch BIGINT NOT NULL,
    UNIQUE (ghost_mxid, set_aside)
);

CREATE TABLE sotto_records (
    device BIGINT NOT NULL REFERENCES sotto_devices ON DELETE CASCADE,
    kind TEXT NOT NULL,
    -- Keyed hashes: of the room, user or sender that the record belongs to, and of its name there.
    parent BYTEA NOT NULL,
    name BYTEA NOT NULL,
    -- Of a room key only: a keyed hash of the device that sent it, and whether it is in the backup.
    origin BYTEA,
    backed_up BIGINT,
    sealed BYTEA NOT NULL,
    PRIMARY KEY (device, kind, parent, name)
);
CREATE INDEX sotto_records_origin ON sotto_records (device, origin, name) WHERE origin IS NOT NULL;
CREATE INDEX sotto_records_backup ON sotto_records (device, backed_up) WHERE backed_up IS NOT NULL;
