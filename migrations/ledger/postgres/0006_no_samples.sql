-- ANALYZE has copied samples of plaintext into pg_stats. Restating a column's type is how its owner deletes them.
ALTER TABLE bridge_delegations ALTER prompt TYPE TEXT;
ALTER TABLE bridge_delegation_controls ALTER prompt TYPE TEXT;
ALTER TABLE bridge_outbox ALTER content TYPE TEXT, ALTER file TYPE TEXT;

ALTER TABLE bridge_delegations ALTER prompt SET STATISTICS 0, ALTER placeholder SET STATISTICS 0;
ALTER TABLE bridge_delegation_controls ALTER prompt SET STATISTICS 0;
ALTER TABLE bridge_outbox ALTER content SET STATISTICS 0;
ALTER TABLE bridge_file_chunks ALTER content SET STATISTICS 0;
