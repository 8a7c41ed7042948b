//! Gathers what goes to the agent with a prompt: the message that it replies to, and files.
//! Both are fetched for the call and never stored.

use std::time::Duration;

use serde_json::Value;
use sotto_common::body::BodyError;

use super::{Delegation, Step, Stop, Worker, call::unreadable_room};
use crate::{
    backend::Request,
    homeserver,
    ledger::conversations,
    memory::SMALL_BYTES,
    model::{
        EventId, Private, Timestamp, catalogue,
        event::{Body, Event},
        file::{Attachment, File},
        job::{Arrival, JobEnd, Prompt},
        message::Said,
        retries::Cause,
    },
    retry::RetryReason,
    sidecar::OpenOptions,
};

/// About three seconds of backoff, after which a file on a server that does not answer is given up.
const MAX_FAILED_DOWNLOADS: u32 = 5;

impl Worker {
    /// `event` is the message that holds `prompt`. Also returns when the message was written that it quotes.
    pub(super) async fn request(
        &self,
        prompt: &Prompt,
        event: &EventId,
        asker_name: Option<Private<String>>,
    ) -> Step<(Request, Option<Timestamp>)> {
        let (mut texts, mut attachments, mut quoted_at) = (Vec::new(), Vec::new(), None);
        if let Some(quoted) = &prompt.quotes {
            let context = match self.quote(quoted).await? {
                Some((Said { text, attachment }, sent_at)) => {
                    quoted_at = Some(sent_at);
                    attachments.extend(attachment);
                    text.0.lines().fold(catalogue::QUOTE_LABEL.to_owned(), |quote, line| quote + "\n> " + line)
                }
                None => catalogue::QUOTE_UNAVAILABLE.into(),
            };
            texts.push(Private(context));
        }
        attachments.extend(prompt.said.attachment.clone());
        if !prompt.said.text.0.is_empty() || attachments.is_empty() {
            texts.push(prompt.said.text.clone());
        }
        let mention = &self.job.work.mention;
        // What a message says of its file's size cannot be trusted.
        let reserved =
            self.stage.budget.reserve(&mention.ghost_mxid, attachments.len() * self.stage.files.max_bytes).await;
        let mut files = Vec::new();
        for attachment in attachments {
            files.push(self.fetch(attachment).await?);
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
        Ok((request, quoted_at))
    }

    pub(super) async fn asker_was_there(&self, at: Timestamp) -> Step<bool> {
        let mention = &self.job.work.mention;
        let room = self.stage.homeserver.room(&mention.room_id, &mention.ghost_mxid);
        let claimed = room.joined_at(&mention.sender_mxid).await.map_err(unreadable_room)?;
        let seen = self.stage.ledger.read(conversations::seen_joining(&mention.room_id, &mention.sender_mxid)).await?;
        Ok(claimed.is_some() && claimed.max(seen) <= Some(at))
    }

    /// The message as it reads now. A ghost must not read for the asker what they could not read themselves.
    async fn quote(&self, id: &EventId) -> Step<Option<(Said, Timestamp)>> {
        let mention = &self.job.work.mention;
        let fetched = match self.stage.homeserver.room(&mention.room_id, &mention.ghost_mxid).event_and_edit(id).await {
            Err(error) if error.is_final() || matches!(error, homeserver::Error::Malformed) => None,
            fetched => fetched?,
        };
        let Some((original, edit)) = fetched else { return Ok(None) };
        let sent_at = original["origin_server_ts"].as_i64().map_or(Timestamp(0), Timestamp);
        if !self.asker_was_there(sent_at).await? {
            return Ok(None);
        }
        let said = match edit {
            Some(edit) => self.content_of(edit).await?.and_then(|content| Said::read(&content.0["m.new_content"])),
            None => self.content_of(original).await?.and_then(|content| Said::read(&content.0)),
        };
        Ok(said.map(|said| (said, sent_at)))
    }

    async fn content_of(&self, mut json: Value) -> Step<Option<Private<Value>>> {
        let (Delegation { sidecar, rules, .. }, mention) = (&*self.stage, &self.job.work.mention);
        let Some(event) = Event::parse(&json.to_string()) else { return Ok(None) };
        let (Body::Encrypted(Some(ciphertext)), Some(sidecar)) = (event.body, sidecar) else {
            // Nothing vouches for a clear message, and the homeserver can point a reply at any that it likes.
            let is_quotable = mention.arrived_as == Arrival::Clear && json["type"] == "m.room.message";
            return Ok(is_quotable.then(|| Private(json["content"].take())));
        };
        // Ghosts share no keys with one another, so each opens what it said itself.
        let reader = if rules.namespace.contains(&event.sender) { &event.sender } else { &mention.ghost_mxid };
        // Authenticated, or anyone could have an old ciphertext read out by posting it again as their own.
        let trigger = &mention.matrix_event_id;
        let options = OpenOptions { trigger, synced_since: self.job.work.turn.began_at, watch_for: Duration::ZERO };
        match sidecar.open_quote(reader, &mention.room_id, &ciphertext.json, options).await {
            Err(error) if error.ghost_is_stopped() => Ok(None),
            opened => Ok(opened?.ok().map(|plaintext| plaintext.content)),
        }
    }

    async fn fetch(&self, Attachment { url, encryption, name, media_type }: Attachment) -> Step<File> {
        let Delegation { homeserver, sidecar, files, .. } = &*self.stage;
        let downloaded = match homeserver.download(&self.job.work.mention.ghost_mxid, &url.0, files.max_bytes).await {
            Ok(Some(bytes)) => bytes,
            Err(homeserver::Error::Body(BodyError::TooLarge(_))) => return Err(Stop::End(JobEnd::FileTooLarge)),
            Err(error) if !error.is_final() && self.job.lease.retries.count(Cause::Download) < MAX_FAILED_DOWNLOADS => {
                return Err(RetryReason::Other(Cause::Download, error.to_string()).into());
            }
            Ok(None) | Err(_) => return Err(Stop::End(JobEnd::FileUnavailable)),
        };
        let bytes = match (encryption, sidecar) {
            (None, _) => Private(downloaded),
            (Some(_), None) => return Err(Stop::End(JobEnd::FileUnavailable)),
            (Some(key), Some(sidecar)) => {
                sidecar.open_attachment(downloaded, &key).await.map_err(|error| match error.is_final() {
                    true => Stop::End(JobEnd::FileDamaged),
                    false => RetryReason::from(error).into(),
                })?
            }
        };
        files.admit(File { name, media_type, bytes }).map_err(|problem| Stop::End(problem.into()))
    }
}
