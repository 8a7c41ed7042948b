//! Reads earlier messages for the asker. A ghost must not read for them what they could not read themselves.

use std::{collections::HashMap, time::Duration};

use serde_json::Value;

use super::{Delegation, Step, Worker, call::unreadable_room};
use crate::{
    homeserver,
    ledger::conversations,
    model::{
        EventId, Private, Timestamp, UserId,
        attachment::Attachment,
        job::Arrival,
        message::Said,
        posted::{Form, Posted},
    },
    sidecar::{OpenOptions, Plaintext},
};

pub(super) struct Quote {
    text: Private<String>,
    pub attachments: Vec<Attachment>,
    pub sent_at: Timestamp,
}

impl Quote {
    pub fn under(&self, label: &str) -> Private<String> {
        Private(format!("{label}\n{}", self.text.0))
    }
}

impl Worker {
    /// The message as it reads now.
    pub(super) async fn quote(&self, id: Option<&EventId>) -> Step<Option<Quote>> {
        let Some(id) = id else { return Ok(None) };
        let Some(posted) = self.post(id).await? else { return Ok(None) };
        if !self.asker_was_there(posted.sent_at).await? {
            return Ok(None);
        }
        let content = self.open(std::slice::from_ref(&posted)).await?.pop().flatten();
        Ok(content.and_then(|content| Said::read(&content.0)).map(|said| Quote {
            text: Private(posted.as_quoted(&said)),
            attachments: said.attachments,
            sent_at: posted.sent_at,
        }))
    }

    pub(super) async fn post(&self, id: &EventId) -> Step<Option<Posted>> {
        let mention = &self.job.work.mention;
        match self.stage.homeserver.room(&mention.room_id, &mention.ghost_mxid).post(id).await {
            Err(error) if error.is_final() || matches!(error, homeserver::Error::Malformed) => Ok(None),
            fetched => Ok(fetched?),
        }
    }

    pub(super) async fn asker_was_there(&self, at: Timestamp) -> Step<bool> {
        Ok(self.asker_joined_at().await?.is_some_and(|joined_at| joined_at <= at))
    }

    /// `None` if they are not in the room.
    pub(super) async fn asker_joined_at(&self) -> Step<Option<Timestamp>> {
        let mention = &self.job.work.mention;
        let room = self.stage.homeserver.room(&mention.room_id, &mention.ghost_mxid);
        let claimed = room.joined_at(&mention.sender_mxid).await.map_err(unreadable_room)?;
        let seen = self.stage.ledger.read(conversations::seen_joining(&mention.room_id, &mention.sender_mxid)).await?;
        Ok(claimed.and(claimed.max(seen)))
    }

    /// What a client shows for each: `None` if nothing vouches for it, and null if it turns out to be no message.
    pub(super) async fn open(&self, posts: &[Posted]) -> Step<Vec<Option<Private<Value>>>> {
        let (Delegation { rules, .. }, mention) = (&*self.stage, &self.job.work.mention);
        let (mut contents, mut sealed) = (vec![None; posts.len()], HashMap::<_, (Vec<_>, Vec<_>)>::new());
        for (place, posted) in posts.iter().enumerate() {
            match &posted.form {
                // The homeserver can forge a clear message, and point a reply at any that it likes.
                Form::Clear(content) => {
                    contents[place] = (mention.arrived_as == Arrival::Clear).then(|| content.clone())
                }
                Form::Sealed(event) => {
                    // Ghosts share no keys with one another, so each opens what it said itself.
                    let reader =
                        if rules.namespace.contains(&posted.sender) { &posted.sender } else { &mention.ghost_mxid };
                    let (places, events) = sealed.entry(reader).or_default();
                    places.push(place);
                    events.push(event);
                }
            }
        }
        for (reader, (places, events)) in sealed {
            places
                .into_iter()
                .zip(self.decrypt(reader, &events).await?)
                .for_each(|(place, content)| contents[place] = content);
        }
        Ok(posts.iter().zip(contents).map(|(posted, content)| Some(posted.shown_content(content?))).collect())
    }

    /// Authenticated, or anyone could have an old ciphertext read out by posting it again as their own.
    async fn decrypt(&self, reader: &UserId, events: &[&Private<String>]) -> Step<Vec<Option<Private<Value>>>> {
        let Some(sidecar) = self.stage.sidecar.as_ref().filter(|_| self.stage.rules.agent(reader).is_some()) else {
            return Ok(Vec::new());
        };
        let (mention, synced_since) = (&self.job.work.mention, self.job.work.turn.began_at);
        let options = OpenOptions { trigger: &mention.matrix_event_id, synced_since, watch_for: Duration::ZERO };
        let openings = match sidecar.open_quotes(reader, &mention.room_id, events, options).await {
            Err(error) if error.ghost_is_stopped() => Vec::new(),
            openings => openings?,
        };
        let content =
            |opened: Plaintext| if opened.event_type == "m.room.message" { opened.content } else { Private::default() };
        Ok(openings.into_iter().map(|opening| opening.ok().map(content)).collect())
    }
}
