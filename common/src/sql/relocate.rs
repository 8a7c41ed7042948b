//! A SQLite database is replaced: by a backup, or by PostgreSQL.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use secrecy::ExposeSecret;

use super::{Database, Location, Schema, pool::Mode};
use crate::{
    files,
    settings::{self, Setting},
};

/// The extension of a file that is there while the database is neither the old one nor the new.
pub(super) const RESTORING: &str = "restoring";

impl Schema {
    /// Puts a copy of `backup` in place of the database, but not before `prepare` has made it safe to run.
    pub async fn restore<T>(
        &'static self,
        location: &Location,
        backup: &Path,
        prepare: impl AsyncFnOnce(&Location) -> Result<T>,
    ) -> Result<T> {
        let Location::Sqlite(path) = location else {
            bail!("the {} is on PostgreSQL; restore it with `pg_restore`", self.name)
        };
        let folder = path.parent().context("the path has no folder")?;
        files::create_private_dir(folder)?;
        let _alone = files::lock(&path.with_extension("lock"), self.program)?;
        let workshop = tempfile::tempdir_in(folder)?;
        let draft = workshop.path().join("draft.sqlite");
        let stored = Location::Sqlite(backup.into());
        let source = async {
            let source = Database::unconnected(&stored, self, Mode::ReadOnly);
            ensure!(self.applied(&source).await? > 0, "it is no {} of this Sotto's", self.name);
            Ok(source)
        };
        source.await.with_context(|| self.cannot_open(&stored))?.back_up(&draft).await?;
        let prepared = prepare(&Location::Sqlite(draft.clone())).await?;
        files::write_private(&path.with_extension(RESTORING), b"")?;
        // Its log must not be applied to the copy, and goes with it.
        let replaced = format!("replaced-{:08x}", rand::random::<u32>());
        for suffix in ["", "-wal", "-shm"] {
            let file = path.with_extension(format!("sqlite{suffix}"));
            if file.exists() {
                fs::rename(file, path.with_extension(format!("{replaced}{suffix}")))?;
            }
        }
        fs::rename(draft, path)?;
        files::adopt(path)?;
        File::open(folder)?.sync_all()?;
        fs::remove_file(path.with_extension(RESTORING))?;
        Ok(File::open(folder)?.sync_all().map(|()| prepared)?)
    }

    /// Copies the database into the empty one at `url`, points `settings` at that, and says what was done.
    pub async fn move_to_postgres(&'static self, from: &Location, url: &str, settings: &Path) -> Result<String> {
        let name = self.name;
        let Location::Sqlite(path) = from else { bail!("the {name} is on PostgreSQL already") };
        let to = Location::parse(url.trim()).map_err(anyhow::Error::msg)?;
        ensure!(path.exists(), "there is no {name} at {}", path.display());
        // Before the copy, which cannot be made twice.
        settings::edit(settings, |_| Ok(()), |_| Ok(()))?;
        let (source, target) = (Database::open(from, self).await?, Database::open(&to, self).await?);
        ensure!(target.is_alone(), "a running {} is using that database", self.program);
        let rows = source.copy_into(&target).await?;
        target.close().await;
        if let Location::Postgres(url) = &to {
            let point = |file: &mut toml_edit::DocumentMut| {
                file.insert(self.setting, url.expose_secret().into());
                Ok(())
            };
            settings::edit(settings, point, |_| Ok(()))?;
        }
        // Out of the way, because a return to this stale copy would repeat work.
        source.close().await;
        let old = path.with_extension("moved");
        fs::rename(path, &old)?;
        Ok(format!(
            "Moved {rows} rows, and set `{}`. Delete {} once Sotto runs on PostgreSQL; never run it on that file again.",
            self.setting,
            old.display()
        ))
    }
}
