# Prometheus rules for the appservice's metrics. The scrape job is taken to be called sotto.
groups:
  - name: sotto
    rules:
      - alert: SottoDown
        expr: up{job="sotto"} == 0
        for: 2m
        annotations:
          summary: The appservice does not answer. The homeserver keeps events for it meanwhile.
      - alert: SottoNeighbourDown
        expr: sotto_neighbour_up == 0
        for: 2m
        annotations:
          summary: "Sotto cannot reach its {{ $labels.neighbour }}. Run `sotto doctor`."
      - alert: SottoGhostNotReady
        expr: sotto_unready_ghosts > 0
        for: 5m
        annotations:
          summary: A ghost is stopped or has no device. Run `sotto doctor`.
      - alert: SottoAnswersAreWaiting
        expr: sotto_oldest_waiting_seconds{state="reply_pending"} > 600
        for: 10m
        annotations:
          summary: Finished answers are not reaching their rooms. Run `sotto jobs --state reply_pending`.
      # The second half sees a series that is born with its first count.
      - alert: SottoJobsNeedALook
        expr: >
          increase(sotto_jobs_ended_total{outcome=~"ambiguous|dead"}[15m]) > 0
          or (sotto_jobs_ended_total{outcome=~"ambiguous|dead"} unless sotto_jobs_ended_total offset 15m)
        annotations:
          summary: "A job ended as {{ $labels.outcome }} ({{ $labels.reason }}). Run `sotto jobs`."
      - alert: SottoAgentQuarantined
        expr: >
          increase(sotto_jobs_ended_total{reason="quarantined"}[15m]) > 0
          or (sotto_jobs_ended_total{reason="quarantined"} unless sotto_jobs_ended_total offset 15m)
        annotations:
          summary: An agent's card no longer verifies. Run `sotto doctor`.
      - alert: SottoMessagesWentUnread
        expr: >
          increase(sotto_envelopes_lost_total[15m]) > 0
          or (sotto_envelopes_lost_total unless sotto_envelopes_lost_total offset 15m)
        annotations:
          summary: "Encrypted messages went unread ({{ $labels.reason }}). Run `sotto status`."
      - alert: SottoIdentityFinding
        expr: sotto_identity_findings_total{finding=~"foreign_device|ghost_.*|.*_rolled_back"} > 0
        annotations:
          summary: "A ghost's keys disagree with the homeserver ({{ $labels.finding }}). See docs/recovery.md."
      - alert: SottoSettingsInvalid
        expr: sotto_settings_valid == 0
        for: 5m
        annotations:
          summary: sotto.toml is not valid, so the next start will fail. Run `sotto reload`.
