//! Hands each effect of a decision to its repository.

use super::{
    Transaction, audit, cancel_requests, capacity, controls, conversations, envelopes, files, history, jobs, outbox,
    rooms,
};
use crate::model::effect::Effect;

impl Transaction<'_> {
    pub fn apply(&mut self, effects: impl IntoIterator<Item = Effect>) {
        for effect in effects {
            match effect {
                Effect::Admit { job, due_at, follow_ups, message } => {
                    jobs::insert(self, &job, due_at, follow_ups);
                    message.into_iter().for_each(|message| outbox::insert(self, *message, Some(&job.mention)));
                }
                Effect::SaveJob(job) => jobs::save(self, &job),
                Effect::RestJob { id, until } => jobs::rest(self, id, until),
                Effect::NudgeJob(id) => jobs::nudge(self, id),
                Effect::FreeJob { id, conversation } => {
                    self.slots -= 1;
                    jobs::start_next(self, &conversation);
                    files::delete_of_job(self, id);
                }
                Effect::SaveControl { job, control } => controls::save(self, job, &control),
                Effect::RequestCancel { by, room, sender, target } => {
                    cancel_requests::insert(self, &by, &room, &sender, &target);
                }
                Effect::Enqueue(draft) => outbox::insert(self, *draft, None),
                Effect::Rewrite { marker, ghost, content, due_at } => {
                    outbox::rewrite(self, &marker, &ghost, content, due_at)
                }
                Effect::Hurry(ids) => outbox::hurry(self, &ids),
                Effect::Withdraw(ids) => outbox::delete(self, &ids),
                Effect::Settle { id, delivery } => outbox::settle(self, id, &delivery),
                Effect::Disarmed { job, turn } => outbox::forget_delay(self, job, turn),
                Effect::KeepContext { mention, target_fingerprint, context, began_at } => {
                    conversations::keep(self, &mention, &target_fingerprint, &context, began_at);
                }
                Effect::BackdateContext { mention, context, to } => {
                    conversations::backdate(self, &mention, context.as_deref(), to)
                }
                Effect::ForgetContext(command) => conversations::forget(self, &command),
                Effect::SpendBudget { holder, ghost } => capacity::spend_budget(self, &holder, &ghost),
                Effect::RequestHistory(request) => history::request(self, &request),
                Effect::SaveHistoryChoice(room, choice) => history::save_choice(self, &room, &choice),
                Effect::PromiseHistory { room, recaps_from, standing_from } => {
                    history::promise(self, &room, recaps_from, standing_from)
                }
                Effect::EndEnvelopes(events, end) => envelopes::end(self, &events, end),
                Effect::SaveEpisode(room, episode) => rooms::save_episode(self, &room, episode),
                Effect::SetWelcomed(room, is_welcomed) => rooms::set_welcomed(self, &room, is_welcomed),
                Effect::SetPaused(room) => rooms::set_paused(self, &room),
                Effect::SetRefused(room) => rooms::set_refused(self, &room),
                Effect::Audit(record) => audit::insert(self, record),
            }
        }
    }
}
