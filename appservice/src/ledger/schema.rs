//! The ledger's tables, and where it is by default.

use sotto_common::{
    layout::Layout,
    sql::{Location, Schema},
};

pub static SCHEMA: Schema = Schema {
    name: "ledger",
    program: "sotto",
    setting: "database_url",
    tables: &[
        "bridge_ledger",
        "bridge_ghosts",
        "bridge_rooms",
        "bridge_memberships",
        "bridge_remote_joins",
        "bridge_transactions",
        "bridge_events",
        "bridge_encrypted_intake",
        "bridge_megolm_indexes",
        "bridge_delegations",
        "bridge_delegation_controls",
        "bridge_cancel_requests",
        "bridge_conversations",
        "bridge_history_choices",
        "bridge_history_requests",
        "bridge_outbox",
        "bridge_file_chunks",
        "bridge_episodes",
        "bridge_rate_limits",
        "bridge_budgets",
        "bridge_dismissals",
        "bridge_audit",
    ],
    migrations: |location| {
        let dialect = match location {
            Location::Sqlite(_) => sqlx::migrate!("./migrations/sqlite"),
            Location::Postgres(_) => sqlx::migrate!("./migrations/postgres"),
        };
        let mut all = Vec::from_iter(sqlx::migrate!("./migrations").iter().chain(dialect.iter()).cloned());
        all.sort();
        all
    },
};

pub fn embedded(layout: &Layout) -> Location {
    Location::Sqlite(layout.app().join("ledger.sqlite"))
}
