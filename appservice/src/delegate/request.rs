//! Gathers what goes to the agent with a prompt. All of it is fetched for the call and never stored.

use super::{Step, Stop, Worker};
use crate::{
    backend::Request,
    memory::SMALL_BYTES,
    model::{EventId, Private, Timestamp, agent::Agent, catalogue, job::Prompt},
    policy::gathering::Excerpt,
};

/// What a prompt brings with it besides the message that it replies to.
#[derive(Default)]
pub(super) struct Background<'a> {
    pub excerpt: Option<Excerpt>,
    /// Of its thread, if the agent has yet to see that.
    pub root: Option<&'a EventId>,
}

pub(super) struct Gathered {
    pub request: Request,
    /// When the oldest message was written that it shows.
    pub oldest: Option<Timestamp>,
    /// Why the root's files are not in it.
    pub left_out: Option<Private<String>>,
}

impl Worker {
    /// `event` is the message that holds `prompt`.
    pub(super) async fn request(
        &self,
        prompt: &Prompt,
        event: &EventId,
        Background { excerpt, root }: Background<'_>,
        agent: &Agent,
        asker_name: Option<Private<String>>,
    ) -> Step<Gathered> {
        let root = root.filter(|root| prompt.quotes.as_ref() != Some(root));
        let (root, quote) = tokio::try_join!(self.quote(root), self.quote(prompt.quotes.as_ref()))?;
        let (excerpt, oldest) = excerpt.map(|excerpt| (excerpt.text, excerpt.oldest)).unwrap_or_default();
        let oldest = root.iter().chain(&quote).map(|quote| quote.sent_at).chain(oldest).min();

        let mut texts = Vec::from_iter(root.iter().map(|root| root.under(catalogue::ROOT_LABEL)).chain(excerpt));
        texts.extend(prompt.quotes.as_ref().map(|_| match &quote {
            Some(quote) => quote.under(catalogue::QUOTE_LABEL),
            None => Private(catalogue::QUOTE_UNAVAILABLE.into()),
        }));
        let of_root = root.map(|root| root.attachments).unwrap_or_default();
        let mut attachments = quote.map(|quote| quote.attachments).unwrap_or_default();
        attachments.extend(prompt.said.attachments.clone());
        if !prompt.said.text.0.is_empty() || attachments.is_empty() {
            texts.push(prompt.said.text.clone());
        }

        let mention = &self.job.work.mention;
        // What a message says of its file's size cannot be trusted.
        let most_bytes = (of_root.len() + attachments.len()) * agent.files.max_bytes;
        let reserved = self.stage.budget.reserve(&mention.ghost_mxid, most_bytes).await;
        let mut files = self.fetch(attachments, &[], &agent.files).await?;
        // The asker did not choose the root's, and a refusal would bar the whole thread.
        let mut left_out = None;
        match self.fetch(of_root, &files, &agent.files).await {
            Err(Stop::Refuse(_, cause)) => left_out = Some(cause),
            fetched => drop(files.splice(..0, fetched?)),
        }
        let request = Request {
            message_id: mention.a2a_message_id(event),
            context_id: None,
            asker: mention.sender_mxid.clone(),
            asker_name,
            texts,
            reserved: reserved.filter(|_| files.iter().map(|file| file.bytes.0.len()).sum::<usize>() > SMALL_BYTES),
            files,
            allowance: self.allowance.clone(),
        };
        Ok(Gathered { request, oldest, left_out })
    }
}
