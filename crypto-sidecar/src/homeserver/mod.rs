//! The homeserver, as one ghost's device sees it.

mod account;
mod keys;
mod media;
mod rooms;
mod sync;

pub use account::{Roster, Witness};
use http::Method;
pub use rooms::{Member, Membership};
use ruma::{DeviceId, OwnedDeviceId, OwnedUserId, UserId};
use serde::Deserialize;
use serde_json::json;
use sotto_common::homeserver::{Error, Transport, bytes, found, json};
pub use sync::{E2ee, SyncCursor, Synced};

const CLIENT: &str = "client/v3";

#[derive(Clone)]
pub struct Homeserver {
    transport: Transport,
    user: OwnedUserId,
    device: Option<OwnedDeviceId>,
}

#[derive(Deserialize)]
struct Device {
    device_id: Option<OwnedDeviceId>,
}

impl Homeserver {
    /// Acts as the user, on no device.
    pub fn new(transport: &Transport, user: &UserId) -> Self {
        Self { transport: transport.clone(), user: user.to_owned(), device: None }
    }

    pub fn on_device(&self, device: &DeviceId) -> Self {
        Self { device: Some(device.to_owned()), ..self.clone() }
    }

    /// Creates a device without a login (MSC4190).
    pub async fn create_device(&self, device: &DeviceId) -> Result<(), Error> {
        let request = self.request(Method::PUT, CLIENT, &["devices", device.as_str()]);
        bytes(request.json(&json!({ "display_name": "Sotto" }))).await.map(drop)
    }

    pub async fn delete_devices_but(&self, kept: Option<&DeviceId>) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Devices {
            devices: Vec<Device>,
        }

        let Devices { devices } = json(self.request(Method::GET, CLIENT, &["devices"])).await?;
        // One by one, since `/delete_devices` does not exist under the Matrix Authentication Service.
        for device in devices.into_iter().filter_map(|device| device.device_id).filter(|id| Some(&**id) != kept) {
            found(bytes(self.request(Method::DELETE, CLIENT, &["devices", device.as_str()]).json(&json!({}))).await)?;
        }
        Ok(())
    }

    /// An older homeserver silently ignores the device that a request names.
    pub async fn honours_device(&self) -> Result<bool, Error> {
        let seen: Device = json(self.request(Method::GET, CLIENT, &["account", "whoami"])).await?;
        Ok(seen.device_id == self.device)
    }

    /// For what needs no device. A refusal then cannot be about the device, whatever code the homeserver gives that.
    fn user_request(&self, method: Method, api: &str, path: &[&str]) -> reqwest::RequestBuilder {
        self.transport.request(method, api, path).query(&[("user_id", &self.user)])
    }

    fn request(&self, method: Method, api: &str, path: &[&str]) -> reqwest::RequestBuilder {
        let request = self.user_request(method, api, path);
        match &self.device {
            Some(device) => request.query(&[("device_id", device)]),
            None => request,
        }
    }
}
