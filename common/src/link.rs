//! The mutual TLS between the two processes, for when no Unix socket joins them.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

/// In each process's folder: its key and its certificate.
pub const IDENTITY_FILE: &str = "link.pem";
/// In each process's folder: the authority, which signs nothing but the two identities.
pub const AUTHORITY_FILE: &str = "link-ca.pem";
/// What every sidecar's certificate names, whatever its address.
pub const SIDECAR_NAME: &str = "sotto-crypto";
/// A frozen process still accepts connections, so each end pings the other this often.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// For a ping, a connection and a handshake.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// The appservice's end, from the files in `folder`.
pub fn client(folder: &Path) -> Result<ClientTlsConfig> {
    let (identity, authority) = read(folder)?;
    Ok(ClientTlsConfig::new().identity(identity).ca_certificate(authority).domain_name(SIDECAR_NAME).timeout(PATIENCE))
}

/// The sidecar's end, which takes no client without a certificate.
pub fn server(folder: &Path) -> Result<ServerTlsConfig> {
    let (identity, authority) = read(folder)?;
    Ok(ServerTlsConfig::new().identity(identity).client_ca_root(authority).timeout(PATIENCE))
}

fn read(folder: &Path) -> Result<(Identity, Certificate)> {
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).with_context(|| format!("cannot read {} (`sotto certificates` writes it)", path.display()))
    };
    let identity = read(IDENTITY_FILE)?;
    Ok((Identity::from_pem(&identity, &identity), Certificate::from_pem(read(AUTHORITY_FILE)?)))
}
