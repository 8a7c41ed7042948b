//! The daily budgets of an agent: one for each room, and one for each person.

use serde::Deserialize;

use super::{RoomId, UserId, agent::Agent, job::JobEnd};

/// What a room or a person has used today of one ghost's budget.
#[derive(Deserialize)]
pub struct Spent {
    pub holder: String,
    pub ghost_mxid: UserId,
    pub used: i64,
}

pub struct Budget {
    /// The room's ID, or the person's.
    pub holder: String,
    pub used: i64,
    pub limit: Option<u32>,
    /// How a prompt past the limit ends.
    pub refusal: JobEnd,
}

impl Budget {
    /// The room's, and then the asker's.
    pub fn both(agent: &Agent, room: &RoomId, asker: &UserId, spent: &[Spent]) -> [Self; 2] {
        let budget = |holder: &str, limit, refusal| {
            let spent = spent.iter().find(|spent| spent.holder == holder && spent.ghost_mxid == agent.ghost);
            Self { holder: holder.into(), used: spent.map_or(0, |spent| spent.used), limit, refusal }
        };
        [
            budget(room, agent.policy.in_room(room).daily_budget, JobEnd::BudgetSpent),
            budget(asker, agent.policy.daily_budget_per_person, JobEnd::SenderBudgetSpent),
        ]
    }

    pub fn is_spent(&self) -> bool {
        self.limit.is_some_and(|limit| self.used >= limit.into())
    }
}
