//! The checks on the installation's own files.

use std::{fs, os::unix::fs::PermissionsExt};

use secrecy::ExposeSecret;
use sotto_common::{layout::Layout, sql::Database};

use super::{Checks, Outcome, problem};
use crate::{
    config::{Config, registration::Registration},
    ledger::{Records, SCHEMA},
};

pub(super) async fn check(checks: &mut Checks, layout: &Layout, config: &Config) {
    checks.add("file modes", modes(layout));
    // A replica has none, and Synapse's user may be the only one who can read it.
    if fs::File::open(layout.registration()).is_ok() {
        checks.add("registration", registration(layout, config));
    } else {
        checks.add("registration", Ok("not compared, because it cannot be read here".into()));
    }
    let read = async { anyhow::Ok(Records(&Database::inspect(&config.ledger, &SCHEMA).await?).backlog().await?) };
    let remedy = "check `database_url` and its server; if the file is damaged or gone, `sotto restore` a backup";
    let waiting = read.await.map(|backlog| backlog.iter().map(|waiting| waiting.count).sum::<i64>());
    checks.add(
        "ledger",
        waiting.map(|waiting| format!("readable, with {waiting} waiting")).map_err(|error| problem(error, remedy)),
    );
}

/// A group may read, since that is how the registration reaches Synapse.
fn modes(layout: &Layout) -> Outcome {
    let inside = [layout.app(), layout.crypto()]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    let secrets = inside.map(|entry| entry.path()).filter(|path| {
        path.extension().is_some_and(|kind| ["toml", "key", "pem", "sqlite"].iter().any(|secret| kind == *secret))
    });
    let is_open =
        |path: &std::path::PathBuf| fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o027 != 0);
    let open = [layout.registration(), layout.app(), layout.crypto()].into_iter().chain(secrets).filter(is_open);
    match Vec::from_iter(open.map(|path| path.display().to_string())).join(" ") {
        open if open.is_empty() => Ok("private".into()),
        open => Err(problem(
            format!("others can read or change {open}"),
            format!("chmod g-w,o= {open}; Synapse can read registration.yaml through the file's group (chgrp)"),
        )),
    }
}

fn registration(layout: &Layout, config: &Config) -> Outcome {
    let remedy = "make the two files agree; `sotto rotate-tokens` gives both new tokens";
    let file = Registration::load(&layout.registration())
        .map_err(|error| problem(error, "mend the file, or put back Synapse's copy"))?;
    let pairs = [
        ("id", &file.id, &*config.appservice_id),
        ("as_token", &file.as_token, config.shared.as_token.expose_secret()),
        ("hs_token", &file.hs_token, config.hs_token.expose_secret()),
    ];
    match pairs.iter().find(|(_, registered, set)| registered != set) {
        Some((key, ..)) => Err(problem(format!("its `{key}` is not the one in sotto.toml"), remedy)),
        None => Ok("agrees with the settings".into()),
    }
}
