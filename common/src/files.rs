//! Private files, locks and sockets.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;
use tokio::net::UnixListener;

/// Makes a folder, and its parents, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

/// Writes a file at mode 0600, whole or not at all, and durably.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("the path has no folder")?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Opens a file for its lock or its mode alone, creating it empty at mode 0600.
pub fn touch_private(path: &Path) -> Result<File> {
    let opened = File::options().create(true).append(true).mode(0o600).open(path);
    opened.with_context(|| format!("cannot open {}", path.display()))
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

/// Listens at `path`, for the owner and the group. The caller holds the lock that makes an old socket stale.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let bind = || -> Result<UnixListener> {
        create_private_dir(path.parent().context("the path has no folder")?)?;
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}
