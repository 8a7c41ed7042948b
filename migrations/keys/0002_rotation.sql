-- The ciphers from before each rotation, sealed by the present one. A name is hashed by each of them in turn, because
-- a rotation can only hash again what is stored.
ALTER TABLE sotto_key_store ADD COLUMN earlier_ciphers BYTEA;
