//! `sotto init`.

use std::{fs, net::SocketAddr, path::Path};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde_json::json;
use sotto_common::{
    files,
    layout::SIDECAR_SOCKET,
    namespace::DEFAULT_GHOST_PREFIX,
    settings::{Name, ServerName, Setting},
    sql::Location,
};
use toml_edit::Value;
use url::Url;

use super::{Dir, setting, tokens::new_token};
use crate::{
    config::{DEFAULT_LISTEN, DEFAULT_METRICS_LISTEN},
    ledger::{self, Ledger},
};

#[derive(Args)]
pub struct Init {
    #[command(flatten)]
    dir: Dir,
    /// Where Sotto reaches the homeserver's client API
    #[arg(long, value_name = "URL", value_parser = setting::<Url>)]
    homeserver: Url,
    /// The part of user IDs after the colon
    #[arg(long, value_name = "NAME", value_parser = setting::<ServerName>)]
    server_name: ServerName,
    /// Where the appservice listens for the homeserver
    #[arg(long, value_name = "ADDR", default_value_t = DEFAULT_LISTEN)]
    listen: SocketAddr,
    /// Where the homeserver reaches --listen [default: http://ADDR]
    #[arg(long, value_parser = setting::<Url>)]
    url: Option<Url>,
    /// Where Prometheus metrics are served
    #[arg(long, value_name = "ADDR", default_value_t = DEFAULT_METRICS_LISTEN)]
    metrics_listen: SocketAddr,
    /// Keep the ledger in this PostgreSQL database instead of SQLite
    #[arg(long, value_name = "URL")]
    database_url: Option<String>,
    /// Keep the keys in this PostgreSQL database, under another role, instead of SQLite
    #[arg(long, value_name = "URL")]
    key_store_url: Option<String>,
    /// How every ghost's user ID starts. Each installation on one homeserver needs its own
    #[arg(long, value_name = "PREFIX", default_value = DEFAULT_GHOST_PREFIX, value_parser = setting::<Name>)]
    ghost_prefix: Name,
}

impl Init {
    pub async fn run(self) -> Result<()> {
        let layout = self.dir.layout();
        // Checked here, because the argument parser would repeat the password in its error.
        for (option, url) in [("--database-url", &self.database_url), ("--key-store-url", &self.key_store_url)] {
            url.as_deref().map(Location::parse).transpose().map_err(|problem| anyhow!("{option}: {problem}"))?;
        }
        for path in [layout.registration(), layout.app(), layout.crypto()] {
            ensure!(!path.exists(), "{} already exists, and `init` overwrites nothing", path.display());
        }
        let [as_token, hs_token] = [new_token(), new_token()];
        let id = match self.ghost_prefix.0.as_str() {
            DEFAULT_GHOST_PREFIX => "sotto".into(),
            prefix => format!("sotto.{prefix}"),
        };
        let shared = [
            line("homeserver", self.homeserver.as_str()),
            line("server_name", &self.server_name.0),
            line("ghost_prefix", &self.ghost_prefix.0),
            line("as_token", &as_token),
        ]
        .concat();
        let app = [
            "# Sotto's appservice. SOTTO_<KEY> overrides any top-level key.\n",
            &shared,
            &line("hs_token", &hs_token),
            &line("appservice_id", &id),
            &line("listen", &self.listen.to_string()),
            &line("metrics_listen", &self.metrics_listen.to_string()),
            &self.database_url.as_ref().map(|url| line("database_url", url)).unwrap_or_default(),
            "# Without this line Sotto serves clear rooms only.\n",
            &line("sidecar", SIDECAR_SOCKET),
        ];
        let key_store = self.key_store_url.as_ref().map(|url| line("key_store_url", url)).unwrap_or_default();
        let crypto = format!("# Sotto's crypto sidecar. SOTTO_<KEY> overrides any key.\n{shared}{key_store}");

        fs::create_dir_all(&layout.0)?;
        files::create_private_dir(&layout.app())?;
        files::create_private_dir(&layout.crypto())?;
        files::write_private(&layout.app_settings(), app.concat().as_bytes())?;
        files::write_private(&layout.crypto_settings(), crypto.as_bytes())?;
        files::write_private(&layout.registration(), self.registration(&id, &as_token, &hs_token).as_bytes())?;
        layout.ledger_key().read_or_create()?;
        if self.database_url.is_none() {
            Ledger::create(&ledger::embedded(&layout)).await?;
        }
        self.print_next_steps(&fs::canonicalize(layout.registration())?);
        Ok(())
    }

    fn url(&self) -> String {
        let url = self.url.as_ref().map(|url| url.as_str().trim_end_matches('/').into());
        url.unwrap_or_else(|| match self.listen {
            address if address.ip().is_unspecified() => format!("http://localhost:{}", address.port()),
            address => format!("http://{address}"),
        })
    }

    /// Values are written as JSON, which YAML reads. The sender is no ghost, because it cannot sync.
    fn registration(&self, id: &str, as_token: &str, hs_token: &str) -> String {
        let server = self.server_name.0.replace('.', r"\.").replace('[', r"\[").replace(']', r"\]");
        let ghosts = format!("^@{}[^:]*:{server}$", self.ghost_prefix.0);
        let fields = [
            ("id", json!(id)),
            ("url", json!(self.url())),
            ("as_token", json!(as_token)),
            ("hs_token", json!(hs_token)),
            ("sender_localpart", json!(format!("_{id}"))),
            ("rate_limited", json!(false)),
            // Lets it make devices. Synapse no longer needs this, but other homeservers do.
            ("io.element.msc4190", json!(true)),
        ];
        let fields: String = fields.iter().map(|(key, value)| format!("{key}: {value}\n")).collect();
        format!("{fields}namespaces:\n  users:\n    - exclusive: true\n      regex: {}\n", json!(ghosts))
    }

    fn print_next_steps(&self, registration: &Path) {
        let (dir, registration, url) = (self.dir.dir.display(), registration.display(), self.url());
        let (prefix, server, port) = (&self.ghost_prefix.0, &self.server_name.0, self.listen.port());
        println!(
            "Sotto is set up in {dir}. What remains:

1. Add this to Synapse's homeserver.yaml, let Synapse's group read the file (chgrp, chmod 640),
   and restart Synapse:

     app_service_config_files:
       - {registration}

   Synapse will call Sotto at {url}. If Synapse runs in a container, mount the file
   into it, set `url` in the file to this host as the container sees it (such as
   http://host.docker.internal:{port}), and set `listen` in {dir}/app/sotto.toml to an
   address that the container can reach.

2. sotto agent add NAME URL --dir {dir}
3. sotto up --dir {dir}
4. Invite @{prefix}NAME:{server} to a room, and mention it.

If no answer comes, `sotto doctor --dir {dir}` says why."
        );
    }
}

fn line(key: &str, value: &str) -> String {
    format!("{key} = {}\n", Value::from(value))
}
