-- Tells which key the content is encrypted under. While it is NULL, the content is plaintext.
ALTER TABLE bridge_ledger ADD COLUMN key_name TEXT;
