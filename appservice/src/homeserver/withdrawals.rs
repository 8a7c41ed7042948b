//! Who has said `!history off`, kept in the room's account data of the appservice's own user.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::Value;
use sotto_common::homeserver::{bytes, json};

use super::{CLIENT, Homeserver, Result};
use crate::model::{RoomId, history::Withdrawals};

const KEY: &str = "sotto.history";

impl Homeserver {
    /// None, if the homeserver has none or keeps none.
    pub async fn withdrawals(&self, room: &RoomId) -> Result<Withdrawals> {
        match json::<Value>(self.account_data(Method::GET, room).await?).await {
            Err(error) if error.is_final() => Ok(Withdrawals::default()),
            kept => Ok(Withdrawals::deserialize(kept?).unwrap_or_default()),
        }
    }

    pub async fn keep_withdrawals(&self, room: &RoomId, withdrawals: &Withdrawals) -> Result<()> {
        bytes(self.account_data(Method::PUT, room).await?.json(withdrawals)).await.map(drop)
    }

    async fn account_data(&self, method: Method, room: &RoomId) -> Result<RequestBuilder> {
        let user = self.own_user.get_or_try_init(async || self.who_am_i(None).await.map(|(user, _)| user)).await?;
        Ok(self.request(user, method, CLIENT, &["user", user, "rooms", room, "account_data", KEY]))
    }
}
