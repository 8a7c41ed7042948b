//! A backup of a whole installation on SQLite, as a folder that is laid out like one.
//!
//! The sidecar's program writes and reads its own part, which holds no key that can be used without the recovery key.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use sotto_common::{
    files,
    layout::Layout,
    sql::{Database, Location},
};

use super::ledger;
use crate::{clock, config::Config, ledger::SCHEMA};

const LEDGER: &str = "ledger.sqlite";

/// Whether it is one, or is written like one.
pub fn is_folder(path: &Path) -> bool {
    path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// Writes a new folder in `parent`, whole or not at all, and prints its path.
pub async fn write(layout: &Layout, parent: &Path) -> Result<()> {
    let config = Config::load(layout)?;
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
    // It belongs to whoever runs this, even in a folder of the appservice's user.
    let draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
    let copy = Layout(draft.path().into());
    files::create_private_dir(&copy.app())?;
    Database::inspect(&config.ledger, &SCHEMA).await?.back_up(&copy.app().join(LEDGER)).await?;
    copy_missing_settings(layout, &copy)?;
    if let Some(key) = config.ledger_key.read()? {
        copy.ledger_key().write(&key)?;
    }
    if !config.sidecars.is_empty() {
        files::create_private_dir(&copy.crypto())?;
        run_sidecars("backup", &copy.crypto(), layout)?;
    }
    let time = humantime::format_rfc3339_millis(SystemTime::from(clock::now())).to_string().replace(':', "");
    let path = parent.join(format!("sotto-{time}"));
    fs::rename(draft.keep(), &path)?;
    File::open(parent)?.sync_all()?;
    println!("{}", path.display());
    Ok(())
}

/// Settings that are there are kept, since a token may have been rotated since.
pub async fn restore(layout: &Layout, backup: &Path) -> Result<()> {
    let copy = Layout(backup.into());
    ensure!(copy.app().join(LEDGER).exists(), "{} is not a folder that `sotto backup` wrote", backup.display());
    fs::create_dir_all(&layout.0)?;
    files::create_private_dir(&layout.app())?;
    let _alone = files::lock(&layout.app().join("lock"), "sotto")?;
    copy_missing_settings(&copy, layout)?;
    if let Location::Postgres(_) = Config::load(layout)?.ledger {
        bail!("the ledger is on PostgreSQL; restore it with `pg_restore`");
    }
    if copy.crypto().exists() {
        run_sidecars("restore", &copy.crypto(), layout)?;
    }
    // The next start takes the backup's key if, and only if, the backup's ledger has been put in place.
    let key = layout.ledger_key().next();
    copy.ledger_key().read()?.iter().try_for_each(|of_backup| key.write(of_backup))?;
    ledger::restore(layout, &copy.app().join(LEDGER), &key).await?;
    layout.ledger_key().advance()
}

/// The registration, and the files of `app/` that an operator has put there or `init` has.
fn copy_missing_settings(from: &Layout, to: &Layout) -> Result<()> {
    let mut pairs = vec![(from.registration(), to.registration())];
    for entry in fs::read_dir(from.app())? {
        let name = entry?.file_name();
        if name != "lock" && !name.as_encoded_bytes().starts_with(b"ledger.") {
            pairs.push((from.app().join(&name), to.app().join(&name)));
        }
    }
    // A link is not followed: the appservice's user could point one at a file that only root may read.
    let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_file());
    for (from, to) in pairs.iter().filter(|(from, to)| is_file(from) && !to.exists()) {
        files::write_private(to, &fs::read(from).with_context(|| format!("cannot read {}", from.display()))?)?;
    }
    Ok(())
}

fn run_sidecars(command: &str, folder: &Path, layout: &Layout) -> Result<()> {
    let program = std::env::current_exe()?.with_file_name("sotto-crypto");
    let status = Command::new(&program).arg(command).arg(folder).arg("--dir").arg(&layout.0).status();
    let status =
        status.with_context(|| format!("cannot start {}; install both programs in one folder", program.display()))?;
    ensure!(
        status.success(),
        "`sotto-crypto {command}` failed. If the two programs have their own users, run this as root"
    );
    Ok(())
}
