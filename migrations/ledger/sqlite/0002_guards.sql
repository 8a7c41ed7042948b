CREATE TRIGGER bridge_encrypted_intake_guard BEFORE UPDATE ON bridge_encrypted_intake
WHEN OLD.state <> 'awaiting_key' OR NEW.intake_fingerprint <> OLD.intake_fingerprint
BEGIN
    SELECT RAISE(ABORT, 'an ended row or a fingerprint cannot change');
END;

CREATE TRIGGER bridge_delegations_guard BEFORE UPDATE ON bridge_delegations
WHEN OLD.ended_at IS NOT NULL OR NEW.target_fingerprint <> OLD.target_fingerprint
BEGIN
    SELECT RAISE(ABORT, 'an ended row or a fingerprint cannot change');
END;
