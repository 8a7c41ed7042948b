//! Carries out the commands that people type.

use super::{Origin, Result, RoomGhost, commit::Commit, routing::Route};
use crate::model::{catalogue, command::Command, job::Mention};

impl Commit<'_> {
    /// `command` says where it was typed, and which one ghost answers it.
    pub async fn obey(
        &mut self,
        origin: &Origin<'_>,
        command: &Mention,
        route: Route,
        ghosts: &[RoomGhost],
    ) -> Result<()> {
        let agents = self.rules.agents.borrow().clone();
        let present = ghosts.iter().filter_map(|ghost| agents.get(&ghost.ghost_mxid));
        let usable: Vec<_> = present.filter(|agent| agent.policy.admits(origin.sender, origin.room).is_ok()).collect();
        let response = match route {
            Route::Cancel(target) if !self.cancel_target(origin, &target).await? => catalogue::NOTHING_TO_CANCEL.into(),
            Route::Command(Command::Cancel) if !self.cancel_all(origin, command.thread_root.as_ref()).await? => {
                catalogue::NOTHING_TO_CANCEL.into()
            }
            Route::Command(Command::Help) => catalogue::HELP.into(),
            Route::Command(Command::Agents) => catalogue::agents(usable.iter().map(|agent| agent.as_ref())),
            Route::Command(Command::Budget) => {
                let mut budgets = Vec::new();
                for agent in &usable {
                    budgets.push((
                        &*agent.name,
                        self.used_today(origin.room, &agent.ghost).await?,
                        agent.policy.in_room(origin.room).daily_budget,
                    ));
                }
                catalogue::budgets(budgets.into_iter())
            }
            Route::Command(Command::Ask { .. }) => catalogue::NO_SUCH_AGENT.into(),
            Route::Command(Command::Forget { name }) => {
                let only = usable.first().filter(|_| usable.len() == 1 && name.0.is_empty()).map(|agent| &agent.ghost);
                let named = self.ledger.ghost_named(&name, ghosts).or(only);
                match named.filter(|ghost| usable.iter().any(|agent| agent.ghost == **ghost)) {
                    Some(ghost) => {
                        self.forget_context(&origin.mention(ghost, command.thread_root.as_ref())).await?;
                        catalogue::FORGOTTEN.into()
                    }
                    None => catalogue::NO_SUCH_AGENT.into(),
                }
            }
            _ => return Ok(()),
        };
        // Someone who may use no agent here cannot make one speak.
        if usable.is_empty() { Ok(()) } else { self.respond(command, &response).await }
    }
}
