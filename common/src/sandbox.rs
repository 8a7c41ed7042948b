//! What a serving process gives up, so that a break-in gets less.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, setrlimit};

/// The files that a process keeps.
pub struct Sandbox<'a> {
    /// Folders that it may read, apart from `hidden`.
    pub readable: &'a [PathBuf],
    /// Out of reach, except for what is `writable` inside it.
    pub hidden: &'a Path,
    /// Folders that it may change.
    pub writable: &'a [&'a Path],
}

impl Sandbox<'_> {
    /// Turns core dumps off and confines the process, and logs whether each took effect.
    ///
    /// Call it before any thread starts: only this thread, and those that it starts, are confined.
    pub fn enter(&self) {
        match forbid_dumps() {
            Ok(()) => tracing::info!("core dumps are off"),
            Err(error) => tracing::warn!("core dumps could not be turned off: {error}"),
        }
        match self.confine() {
            Ok(()) => tracing::info!("Landlock is in force"),
            Err(error) => {
                tracing::warn!("Landlock is not in force, so only file modes keep the two processes apart: {error}")
            }
        }
    }

    #[cfg(target_os = "linux")]
    fn confine(&self) -> Result<()> {
        use landlock::{
            ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules,
        };

        // It need not exist yet, and must stay hidden when it does.
        let hidden =
            self.hidden.canonicalize().or_else(|missing| match (self.hidden.parent(), self.hidden.file_name()) {
                (Some(parent), Some(name)) => Ok(parent.canonicalize()?.join(name)),
                _ => Err(missing),
            })?;
        let roots = self.readable.iter().filter_map(|root| root.canonicalize().ok());
        let readable: Vec<_> = roots.flat_map(|root| around(root, &hidden)).collect();
        let (all, read) = (AccessFs::from_all(ABI::V3), AccessFs::ReadFile | AccessFs::ReadDir);
        let confined = Ruleset::default()
            .handle_access(all)?
            .create()?
            .add_rules(path_beneath_rules(readable, read))?
            .add_rules(path_beneath_rules(self.writable, all & !AccessFs::Execute))?
            .restrict_self()?;
        anyhow::ensure!(confined.ruleset != RulesetStatus::NotEnforced, "the kernel does not offer it");
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    fn confine(&self) -> Result<()> {
        anyhow::bail!("it needs Linux")
    }
}

/// Landlock can only allow, so "all of `root` but `hidden`" is spelt out as the neighbours of each step down to it.
#[cfg(target_os = "linux")]
fn around(root: PathBuf, hidden: &Path) -> Vec<PathBuf> {
    if root.starts_with(hidden) {
        return Vec::new();
    } else if !hidden.starts_with(&root) {
        return vec![root];
    }
    // A link could lead inside. Where it leads outside, its target is allowed anyway.
    let entries =
        root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| !path.is_symlink());
    entries.flat_map(|entry| around(entry, hidden)).collect()
}

fn forbid_dumps() -> Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // This also keeps other processes of the same user out of its memory.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}
