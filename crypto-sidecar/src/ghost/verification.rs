//! Emoji verification with a person, in a room of its own, which is how clients expect it between two users.

use std::time::Duration;

use matrix_sdk_crypto::{
    OtherUserIdentity, Sas, SasState, VerificationRequest, VerificationRequestState,
    types::requests::{AnyOutgoingRequest, OutgoingRequest},
};
use ruma::{
    UserId,
    api::client::message::send_message_event::v3 as send,
    events::{key::verification::VerificationMethod, room::message::RoomMessageEventContent},
};
use sotto_proto::{VerifyResponse, verify_request::Move, verify_response::Stage};
use tokio::time::Instant;

use super::{
    Ghost,
    remote::{Asked, Halt},
    verification_room::VerificationRoom,
};
use crate::{fault::Fault, homeserver::Membership};

/// As long as the machine then waits for each of the person's moves.
const WAIT_FOR_JOIN: Duration = Duration::from_mins(10);
/// The operator's command asks several times a second, so after this it is gone.
const UNATTENDED_AFTER: Duration = Duration::from_secs(10);

/// A ghost runs one at a time.
pub struct Flow {
    room: VerificationRoom,
    began_at: Instant,
    attended_at: Instant,
    /// `None` until the person has joined. Some clients ignore a request from before that.
    request: Option<VerificationRequest>,
}

impl Ghost {
    pub async fn verify(&mut self, user: &UserId, next: Move, asked: &mut Asked) -> Result<VerifyResponse, Halt> {
        if next == Move::Start {
            self.start_verification(user).await?;
            return Ok(VerifyResponse::default());
        }
        self.need_devices(&[user], asked).await?;
        self.need_sessions(&[user], asked).await?;
        let flow = self.verification.take_if(|flow| flow.room.person == user);
        let mut flow = flow.ok_or(Fault::Refused("that verification is no longer under way"))?;
        // After a failure the flow is gone, and the chores leave its room.
        self.chores.soon();
        let (stage, emoji) = self.advance(&mut flow, next).await?;
        match stage {
            Stage::Waiting | Stage::Comparing => self.verification = Some(Flow { attended_at: Instant::now(), ..flow }),
            Stage::Verified | Stage::Cancelled => self.leave_verification_room().await?,
        }
        Ok(VerifyResponse { stage: stage.into(), emoji })
    }

    /// Leaves the room of a verification that has failed, or whose operator has gone.
    pub async fn tidy_verification(&mut self) -> Result<(), Fault> {
        if let Some(mut flow) = self.verification.take_if(|flow| flow.attended_at.elapsed() > UNATTENDED_AFTER) {
            self.advance(&mut flow, Move::Cancel).await?;
        }
        if self.verification.is_some() {
            self.chores.soon();
            return Ok(());
        }
        self.leave_verification_room().await
    }

    async fn start_verification(&mut self, user: &UserId) -> Result<(), Fault> {
        if self.surroundings.config.shared.namespace.contains(user.as_str()) {
            return Err(Fault::Refused("name a person, not a ghost"));
        }
        self.current_identity(user).await?;
        self.chores.soon();
        self.verification = None;
        let room = self.open_verification_room(user.to_owned()).await?;
        self.verification = Some(Flow { room, began_at: Instant::now(), attended_at: Instant::now(), request: None });
        Ok(())
    }

    /// Returns where it stands, and the emoji if they are to be compared.
    async fn advance(&mut self, flow: &mut Flow, next: Move) -> Result<(Stage, Vec<String>), Fault> {
        let Some(request) = flow.request.clone() else {
            let is_over = next == Move::Cancel || flow.began_at.elapsed() > WAIT_FOR_JOIN;
            return Ok((if is_over { Stage::Cancelled } else { self.request_once_joined(flow).await? }, Vec::new()));
        };
        for event in self.read_verification_room(&mut flow.room).await? {
            self.machine.receive_verification_event(&event).await?;
        }
        let own_moves = self.moves(&request, next).await?;
        for outgoing in self.machine.outgoing_requests().await?.into_iter().chain(own_moves) {
            self.send_verification_message(&flow.room, outgoing).await?;
        }

        let sas = self.emoji_exchange(&request);
        Ok(match sas.as_ref().map(Sas::state) {
            Some(SasState::KeysExchanged { emojis: Some(shown), .. }) => {
                (Stage::Comparing, shown.emojis.map(|emoji| format!("{} {}", emoji.symbol, emoji.description)).into())
            }
            _ if request.is_done() || sas.as_ref().is_some_and(Sas::is_done) => {
                // It counts once the homeserver shows the ghost's signature on the person's identity.
                if !self.current_identity(&flow.room.person).await?.is_verified() {
                    return Err(Fault::Refused(
                        "the emoji matched, but that device could not vouch for its owner's identity",
                    ));
                }
                (Stage::Verified, Vec::new())
            }
            _ if request.is_cancelled() || request.timed_out() || sas.is_some_and(|sas| sas.is_cancelled()) => {
                (Stage::Cancelled, Vec::new())
            }
            _ => (Stage::Waiting, Vec::new()),
        })
    }

    async fn request_once_joined(&mut self, flow: &mut Flow) -> Result<Stage, Fault> {
        let members = self.homeserver.members(&flow.room.id).await?;
        match members.iter().find(|member| member.user == flow.room.person).map(|member| member.membership) {
            Some(Membership::Invite) => return Ok(Stage::Waiting),
            Some(Membership::Join) => {}
            _ => return Ok(Stage::Cancelled),
        }
        let (identity, methods) =
            (self.current_identity(&flow.room.person).await?, Some(vec![VerificationMethod::SasV1]));
        let invitation = RoomMessageEventContent::new(identity.verification_request_content(methods.clone()));
        let event = self.say_in(&flow.room, &invitation).await?;
        flow.request = Some(identity.request_verification(&flow.room.id, &event, methods));
        Ok(Stage::Waiting)
    }

    async fn moves(&self, request: &VerificationRequest, next: Move) -> Result<Vec<OutgoingRequest>, Fault> {
        let mut moves: Vec<OutgoingRequest> = Vec::new();
        match (self.emoji_exchange(request), next) {
            (Some(sas), Move::Cancel) => moves.extend(sas.cancel().map(Into::into)),
            (None, Move::Cancel) => moves.extend(request.cancel().map(Into::into)),
            (Some(sas), Move::Confirm) => {
                let (messages, signature) = sas.confirm().await?;
                moves.extend(messages.into_iter().map(Into::into).chain(signature.map(Into::into)));
            }
            (Some(sas), _) if matches!(sas.state(), SasState::Started { .. }) => {
                moves.extend(sas.accept().map(Into::into))
            }
            (None, _) if matches!(request.state(), VerificationRequestState::Ready { .. }) => {
                moves.extend(request.start_sas().await?.map(|(_, start)| start.into()));
            }
            _ => {}
        }
        Ok(moves)
    }

    fn emoji_exchange(&self, request: &VerificationRequest) -> Option<Sas> {
        self.machine.get_verification(request.other_user(), request.flow_id().as_str())?.sas_v1().map(|sas| *sas)
    }

    /// Only what this verification makes is sent. The machine would also offer secrets to devices that ask.
    async fn send_verification_message(
        &mut self,
        room: &VerificationRoom,
        outgoing: OutgoingRequest,
    ) -> Result<(), Fault> {
        match outgoing.request() {
            AnyOutgoingRequest::RoomMessage(message) if message.room_id == room.id => {
                let event = self.say_in(room, &*message.content).await?;
                self.machine.mark_request_as_sent(outgoing.request_id(), &send::Response::new(event)).await?;
            }
            AnyOutgoingRequest::SignatureUpload(signatures) => {
                let response = self.homeserver.upload_signatures(signatures).await?;
                self.machine.mark_request_as_sent(outgoing.request_id(), &response).await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn current_identity(&mut self, user: &UserId) -> Result<OtherUserIdentity, Fault> {
        self.devices.note_change(user);
        self.refresh_devices(&[user]).await?;
        let identity = self.machine.get_identity(user, None).await?.and_then(|identity| identity.other());
        identity.ok_or(Fault::Refused("that user has no cross-signing identity; they set one up in their client"))
    }
}
