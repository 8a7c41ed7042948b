-- What a running job's placeholder shows, as JSON. It holds message content, and is cleared with the prompt.
ALTER TABLE bridge_delegations ADD COLUMN placeholder TEXT;
