//! A ghost's work that no caller waits for.

use std::time::Duration;

use tokio::time::Instant;

use super::Ghost;
use crate::fault::Fault;

/// Keeps chores off the path of the answer that caused them, and lets several keys share a request.
const SOON: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Chores {
    due_at: Option<Instant>,
    check_standing: bool,
    secure: bool,
    /// It is due by itself, since a rollback goes unnoticed until it is done.
    generation_due_at: Option<Instant>,
}

impl Chores {
    pub fn due_at(&self) -> Option<Instant> {
        self.due_at.into_iter().chain(self.generation_due_at).min()
    }

    pub fn at_once(&mut self) {
        self.due_at = Some(Instant::now());
    }

    pub fn advance_generation_now(&mut self) {
        self.generation_due_at.get_or_insert_with(Instant::now);
    }

    pub fn soon(&mut self) {
        self.due_at.get_or_insert_with(|| Instant::now() + SOON);
    }

    /// Looks at secret storage and the backup, too.
    pub fn secure_soon(&mut self) {
        self.secure = true;
        self.soon();
    }

    /// Looks at the ghost's published keys, too.
    pub fn check_standing_soon(&mut self) {
        self.check_standing = true;
        self.secure_soon();
    }
}

impl Ghost {
    pub async fn do_chores(&mut self) -> Result<(), Fault> {
        if self.chores.generation_due_at.is_some_and(|at| at <= Instant::now()) {
            return self.finish_urgent_chores().await;
        }
        let chores = std::mem::take(&mut self.chores);
        self.chores.generation_due_at = chores.generation_due_at;
        let done = async {
            self.tidy_verification().await?;
            if chores.check_standing {
                self.check_standing(Instant::now()).await?;
            }
            self.repair().await?;
            if chores.secure {
                self.secure().await?;
            }
            self.back_up_some_keys().await
        };
        done.await.inspect_err(|_| {
            self.chores.due_at = Some(Instant::now() + RETRY);
            self.chores.secure = true;
            self.chores.check_standing |= chores.check_standing;
        })
    }

    /// What must not be left undone when the ghost is unloaded.
    pub async fn finish_urgent_chores(&mut self) -> Result<(), Fault> {
        if self.chores.generation_due_at.is_some() {
            self.chores.generation_due_at = Some(Instant::now() + SOON);
            self.advance_generation().await?;
            self.chores.generation_due_at = None;
        }
        Ok(())
    }
}
