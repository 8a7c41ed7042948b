//! The socket through which `sotto-crypto`'s own commands reach the running sidecar: both its ends.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result};
use ruma::UserId;
use sotto_common::{files, listen};
use sotto_proto::{
    HealthRequest, HealthResponse, IdentitiesRequest, IdentitiesResponse, Identity, VerifyRequest, VerifyResponse,
    admin_client::AdminClient,
    admin_server::{Admin, AdminServer},
};
use subtle::ConstantTimeEq;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint, Server},
};

use super::{Reply, registry::Registry};
use crate::{fault::Fault, ghost};

const SOCKET: &str = "admin.sock";
/// Landlock keeps the appservice from reading a file in this folder, but not from connecting to a socket.
const TOKEN: &str = "admin.token";

pub struct Door {
    listener: UnixListener,
    token: String,
}

impl Door {
    pub fn open(folder: &Path) -> Result<Self> {
        let token = hex::encode(rand::random::<[u8; 32]>());
        files::write_private(&folder.join(TOKEN), token.as_bytes())?;
        Ok(Self { listener: listen::on_socket(&folder.join(SOCKET))?, token })
    }

    pub(super) async fn serve(self, registry: Arc<Registry>) -> Result<(), tonic::transport::Error> {
        let check = move |request: Request<()>| {
            let is_right =
                request.metadata().get(TOKEN).is_some_and(|shown| shown.as_bytes().ct_eq(self.token.as_bytes()).into());
            if is_right {
                Ok(request)
            } else {
                Err(Status::unauthenticated("the sidecar has restarted; run the command again"))
            }
        };
        let service = AdminServer::with_interceptor(Service(registry), check);
        Server::builder().serve_with_incoming(service, UnixListenerStream::new(self.listener)).await
    }
}

pub struct Token(AsciiMetadataValue);

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(TOKEN, self.0.clone());
        Ok(request)
    }
}

pub type Client = AdminClient<InterceptedService<Channel, Token>>;

pub async fn connect(folder: &Path) -> Result<Client> {
    let channel = Endpoint::from_shared(format!("unix:{}", folder.join(SOCKET).display()))?.connect().await;
    let channel = channel.ok().context("this command needs the sidecar to be running, and to be run as its user")?;
    Ok(AdminClient::with_interceptor(channel, Token(fs::read_to_string(folder.join(TOKEN))?.parse()?)))
}

struct Service(Arc<Registry>);

#[tonic::async_trait]
impl Admin for Service {
    async fn identities(&self, _: Request<IdentitiesRequest>) -> Reply<IdentitiesResponse> {
        let mut identities = Vec::new();
        for ghost in self.0.surroundings.roster.ghosts().await.map_err(Fault::from)? {
            let identity = match self.0.ghost(ghost.as_str())?.device().await {
                Ok(_) | Err(Fault::Elsewhere) => ghost::identity(&self.0.surroundings.store, &ghost).await,
                Err(fault) => Err(fault),
            };
            identities.push(identity.unwrap_or_else(|fault| Identity {
                ghost: ghost.into(),
                problem: fault.to_string(),
                ..Default::default()
            }));
        }
        Ok(Response::new(IdentitiesResponse { identities }))
    }

    async fn health(&self, _: Request<HealthRequest>) -> Reply<HealthResponse> {
        self.0.while_present(async { Ok(Response::new(HealthResponse {})) }).await
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Reply<VerifyResponse> {
        let request = request.into_inner();
        let user = UserId::parse(&request.user)
            .map_err(|_| Status::invalid_argument("name the person by their full user ID"))?;
        Ok(Response::new(self.0.ghost(&request.ghost)?.verify(user, request.r#move()).await?))
    }
}
