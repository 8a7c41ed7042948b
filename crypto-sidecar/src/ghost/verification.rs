//! Emoji verification with a person, in a room of its own, which is how clients expect it between two users.

use matrix_sdk_crypto::{
    Sas, SasState, VerificationRequest, VerificationRequestState,
    types::requests::{AnyOutgoingRequest, OutgoingRequest},
};
use ruma::{
    OwnedRoomId, UserId,
    api::client::message::send_message_event::v3 as send,
    events::{key::verification::VerificationMethod, room::message::RoomMessageEventContent},
};
use sotto_proto::{VerifyResponse, verify_request::Move, verify_response::Stage};

use super::Ghost;
use crate::fault::Fault;

/// A ghost runs one at a time.
pub struct Flow {
    room: OwnedRoomId,
    cursor: Option<String>,
    request: VerificationRequest,
}

impl Ghost {
    pub async fn verify(&mut self, user: &UserId, next: Move) -> Result<VerifyResponse, Fault> {
        if next == Move::Start {
            self.start_verification(user).await?;
        }
        let flow = self.verification.as_mut().filter(|flow| flow.request.other_user() == user);
        let flow = flow.ok_or(Fault::Refused("that verification is no longer under way"))?;
        let (events, cursor) = self.homeserver.events_after(&flow.room, flow.cursor.as_deref()).await?;
        flow.cursor = cursor.or(flow.cursor.take());
        let request = flow.request.clone();
        for event in events.iter().filter(|event| event.sender() == user) {
            self.machine.receive_verification_event(event).await?;
        }

        let mut outgoing: Vec<OutgoingRequest> = Vec::new();
        match (self.emoji_exchange(&request), next) {
            (Some(sas), Move::Cancel) => outgoing.extend(sas.cancel().map(Into::into)),
            (None, Move::Cancel) => outgoing.extend(request.cancel().map(Into::into)),
            (Some(sas), Move::Confirm) => {
                let (messages, signature) = sas.confirm().await?;
                outgoing.extend(messages.into_iter().map(Into::into).chain(signature.map(Into::into)));
            }
            (Some(sas), _) if matches!(sas.state(), SasState::Started { .. }) => {
                outgoing.extend(sas.accept().map(Into::into))
            }
            (None, _) if matches!(request.state(), VerificationRequestState::Ready { .. }) => {
                outgoing.extend(request.start_sas().await?.map(|(_, start)| start.into()));
            }
            _ => {}
        }
        self.send_verification_messages(self.machine.outgoing_requests().await?.into_iter().chain(outgoing)).await?;

        let sas = self.emoji_exchange(&request);
        let (stage, emoji) = match sas.as_ref().map(Sas::state) {
            Some(SasState::KeysExchanged { emojis: Some(shown), .. }) => (Stage::Comparing, shown.emojis.into()),
            _ if request.is_done() || sas.as_ref().is_some_and(Sas::is_done) => {
                (self.conclude_verification(user).await?, Vec::new())
            }
            _ if request.is_cancelled() || request.timed_out() || sas.is_some_and(|sas| sas.is_cancelled()) => {
                (Stage::Cancelled, Vec::new())
            }
            _ => (Stage::Waiting, Vec::new()),
        };
        let emoji = emoji.iter().map(|emoji| format!("{} {}", emoji.symbol, emoji.description)).collect();
        Ok(VerifyResponse { stage: stage.into(), emoji })
    }

    async fn start_verification(&mut self, user: &UserId) -> Result<(), Fault> {
        if self.surroundings.config.shared.namespace.contains(user.as_str()) {
            return Err(Fault::Refused("name a person, not a ghost"));
        }
        self.devices.note_change(user);
        self.refresh_devices(&[user]).await?;
        let identity = self.machine.get_identity(user, None).await?.and_then(|identity| identity.other());
        let identity = identity
            .ok_or(Fault::Refused("that user has no cross-signing identity; they set one up in their client"))?;
        if let Some(earlier) = self.verification.take() {
            // It may be gone already, and nothing depends on it.
            let _ = self.homeserver.leave(&earlier.room).await;
        }
        let (room, methods) = (self.homeserver.create_chat(user).await?, Some(vec![VerificationMethod::SasV1]));
        let invitation = RoomMessageEventContent::new(identity.verification_request_content(methods.clone()));
        let request = identity.request_verification(&room, &self.homeserver.send(&room, &invitation).await?, methods);
        self.verification = Some(Flow { room, cursor: None, request });
        Ok(())
    }

    fn emoji_exchange(&self, request: &VerificationRequest) -> Option<Sas> {
        self.machine.get_verification(request.other_user(), request.flow_id().as_str())?.sas_v1().map(|sas| *sas)
    }

    /// Only what a verification makes is sent. The machine would also offer secrets to devices that ask.
    async fn send_verification_messages(&self, requests: impl Iterator<Item = OutgoingRequest>) -> Result<(), Fault> {
        for request in requests {
            match request.request() {
                AnyOutgoingRequest::RoomMessage(message) => {
                    let event = self.homeserver.send(&message.room_id, &*message.content).await?;
                    self.machine.mark_request_as_sent(request.request_id(), &send::Response::new(event)).await?;
                }
                AnyOutgoingRequest::SignatureUpload(signatures) => {
                    let response = self.homeserver.upload_signatures(signatures).await?;
                    self.machine.mark_request_as_sent(request.request_id(), &response).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// It counts once the homeserver shows the ghost's signature on the person's identity.
    async fn conclude_verification(&mut self, user: &UserId) -> Result<Stage, Fault> {
        self.devices.note_change(user);
        self.refresh_devices(&[user]).await?;
        match self.machine.get_identity(user, None).await? {
            Some(identity) if identity.is_verified() => Ok(Stage::Verified),
            _ => Err(Fault::Refused("the emoji matched, but that device could not vouch for its owner's identity")),
        }
    }
}
