//! Private files and locks.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown, lchown},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::geteuid;
use tempfile::NamedTempFile;

/// What root makes in a service's folder must belong to that service, or it could not start again.
pub fn adopt(new: &Path) -> Result<()> {
    if geteuid().is_root() {
        let folder = fs::metadata(std::path::absolute(new)?.with_file_name(""))?;
        lchown(new, Some(folder.uid()), Some(folder.gid()))?;
    }
    Ok(())
}

/// Makes a folder, and its parents, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> Result<()> {
    let is_new = !path.exists();
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))?;
    if is_new { adopt(path) } else { Ok(()) }
}

/// Writes a file, whole or not at all, and durably. A new one has mode 0600, and an old one keeps its mode and owner.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("the path has no folder")?;
        let mut draft = NamedTempFile::new_in(folder)?;
        if let Ok(old) = fs::metadata(path) {
            fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
            draft.as_file().set_permissions(old.permissions())?;
        } else {
            adopt(draft.path())?;
        }
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a file that holds one secret, without what an editor puts around it.
pub fn read_secret(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    ensure!(!secret.is_empty(), "{} is empty", path.display());
    Ok(secret.into())
}

/// Opens a file for its lock or its mode alone, creating it empty at mode 0600.
pub fn touch_private(path: &Path) -> Result<File> {
    let is_new = !path.exists();
    let opened = File::options().create(true).append(true).mode(0o600).open(path);
    let opened = opened.with_context(|| format!("cannot open {}", path.display()))?;
    if is_new { adopt(path).map(|()| opened) } else { Ok(opened) }
}

/// Takes the lock at `path` for as long as the returned file lives. `holder` names who else could have it.
pub fn lock(path: &Path, holder: &str) -> Result<File> {
    let file = touch_private(path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!("another {holder} is already using this folder (it holds {}); stop that one first", path.display())
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}
