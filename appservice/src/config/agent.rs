//! One `[agents.NAME]` table.

use std::path::PathBuf;

use reqwest::header::{AUTHORIZATION, HeaderName};
use sotto_common::{
    namespace::Namespace,
    settings::{Name, Section},
};
use url::{Host, Url};

use crate::model::{
    RoomId,
    agent::{Agent, Credentials, Header, Protocol, SecretSource, Timeouts},
    file::FilePolicy,
    history::HistoryPolicy,
    policy::{CredentialScan, Encryption, Policy, RoomRules, Senders, Stage},
};

pub fn read(
    Name(name): Name,
    section: &mut Section,
    namespace: Option<&Namespace>,
    staging_rooms: &[RoomId],
    timeouts: Timeouts,
    files: &FilePolicy,
) -> Option<Agent> {
    let url = section.required::<Url>("url", "The agent's A2A address, or its card's. A change refuses its queued jobs, ends its running ones and starts new conversations.");
    let card_url = section
        .optional::<Url>("card", "Where its card is, if not in a usual place. A change acts as one of `url` does.");
    let allow_plain_http = section.or("allow_plain_http", false, "Permit `http://` to a host that is not loopback.");
    for (key, url) in [("url", &url), ("card", &card_url)] {
        if url.as_ref().is_some_and(leaves_the_machine_in_the_clear) && !allow_plain_http {
            let remedy = "use https://, or opt in with `allow_plain_http = true` (`--allow-plain-http`)";
            section.reject(key, &format!("plain http:// would carry prompts off this machine unencrypted; {remedy}"));
        }
    }
    let display_name = section.optional("display_name", "The ghost's name. By default the card's, or else NAME.");
    let avatar = section.path("avatar_file", "The ghost's avatar. By default the card's icon.");
    let is_dev = section.or("stage", Stage::Prod, "`dev` confines it to `staging_rooms`.") == Stage::Dev;
    let own_server = namespace.map_or("", |namespace| &namespace.server);
    let policy = read_policy(section, own_server, Some(staging_rooms).filter(|_| is_dev));
    let shows_errors = section
        .optional(
            "show_errors",
            "Show the agent's own words about a failure in the room. By default, only if `stage` is `dev`.",
        )
        .unwrap_or(is_dev);
    let notifies = section.or(
        "notify_answers",
        false,
        "Send its answers as `m.text`, which notifies a room's members. In a direct chat they always are.",
    );
    let own_types = section.list("file_types", "Replaces the top-level setting for this agent.");
    let files = FilePolicy { types: own_types.unwrap_or_else(|| files.types.clone()), ..*files };
    let history = read_history(section);
    let protocol = read_protocol(section);
    let timeouts = Timeouts {
        request: section
            .optional("request_timeout", "Replaces the top-level setting for this agent.")
            .unwrap_or(timeouts.request),
        task: section.optional("task_timeout", "The same. It may be days.").unwrap_or(timeouts.task),
        input_wait: section.optional("input_wait_timeout", "The same.").unwrap_or(timeouts.input_wait),
    };
    let card_keys = section.path(
        "card_keys_file",
        "A JWK Set of P-256 keys. Unless one of them has signed the card, the agent is quarantined.",
    );
    let credentials = read_credentials(section);
    let ghost = namespace?.ghost(&name).parse().map_err(|_| section.reject("url", "the ghost's user ID is too long"));
    Some(Agent {
        name,
        ghost: ghost.ok()?,
        url: url?,
        card_url,
        card_keys,
        policy,
        files,
        history,
        purpose: Default::default(),
        display_name,
        avatar,
        credentials,
        protocol,
        timeouts,
        shows_errors,
        notifies,
    })
}

fn read_history(section: &mut Section) -> HistoryPolicy {
    let default = HistoryPolicy::default();
    HistoryPolicy {
        mode: section.or("history", default.mode, "When it is shown a room's earlier messages: never; for `!recap` and after a moderator's `!history on`; or also with every prompt."),
        max_messages: section.or("history_max_messages", default.max_messages, "The most earlier messages that go with one prompt."),
        max_bytes: section.or("history_max_bytes", default.max_bytes, "The most bytes of them."),
    }
}

fn read_protocol(section: &mut Section) -> Protocol {
    let version =
        section.optional("protocol_version", "The version of A2A to speak. By default, the card's first choice.");
    let extensions: Vec<String> =
        section.list_or("extensions", &[], "The URIs of the A2A extensions to ask for in each call.");
    if extensions
        .iter()
        .any(|uri| Url::parse(uri).is_err() || !uri.bytes().all(|byte| byte.is_ascii_graphic() && byte != b','))
    {
        section.reject("extensions", "expected URIs, with no spaces or commas in them");
    }
    let offers_context_id = section.or(
        "offer_context_id",
        true,
        "Begin a conversation with a `contextId` of Sotto's. Turn it off for an agent that accepts only its own.",
    );
    Protocol { version, extensions, offers_context_id }
}

fn read_policy(section: &mut Section, own_server: &str, staging_rooms: Option<&[RoomId]>) -> Policy {
    let mut allow = section.list(
        "allow",
        "Who may invite and invoke it. By default, the users of `server_name`. `@PREFIX*` lets in a bridge's users there.",
    );
    for senders in allow.iter_mut().flatten() {
        if let Senders::Prefix { server, .. } = senders {
            // Any other server could make users that start so.
            *server = Some(own_server.into());
        }
    }
    let deny: Vec<Senders> = section.list_or(
        "deny_senders",
        &[],
        "Who may not, besides the users of common bridges, unless `allow` has their very user ID. `@PREFIX*` is any user ID that starts so.",
    );
    if deny.iter().any(|senders| senders.unlikely_server(own_server).is_some()) {
        section.reject("deny_senders", "a user is written in full, like @ada:example.org");
    }
    let mut rooms: Option<Vec<RoomId>> =
        section.list("allow_rooms", "The only rooms in which it works. By default, any.");
    if let Some(staging_rooms) = staging_rooms {
        rooms.get_or_insert_with(|| staging_rooms.into()).retain(|room| staging_rooms.contains(room));
    }
    let everywhere = RoomRules {
        encryption: section.or(
            "encryption",
            Encryption::Allow,
            "`require` refuses prompts in clear rooms, and `refuse` those in encrypted ones.",
        ),
        daily_budget: section.optional(
            "daily_budget",
            "How many prompts it takes from one room in a day, by UTC. By default, any number.",
        ),
    };
    let exceptions = section.tables("rooms", |id: RoomId, room| {
        let encryption = room.optional("encryption", "The agent's `encryption`, for the room whose ID is NAME.");
        let daily_budget = room.optional("daily_budget", "The agent's `daily_budget`, for that room.");
        Some((
            id,
            RoomRules {
                encryption: encryption.unwrap_or(everywhere.encryption),
                daily_budget: daily_budget.or(everywhere.daily_budget),
            },
        ))
    });
    Policy {
        allow: allow.unwrap_or_else(|| vec![Senders::Server(own_server.into())]),
        daily_budget_per_person: section.optional(
            "daily_budget_per_person",
            "How many prompts it takes from one person in a day, over all rooms. By default, any number.",
        ),
        credential_scan: section.or(
            "credential_scan",
            CredentialScan::Mask,
            "What to do with well-known kinds of credential in its replies.",
        ),
        exceptions: exceptions.into_iter().collect(),
        deny,
        rooms,
        everywhere,
    }
}

fn read_credentials(section: &mut Section) -> Credentials {
    let mut headers = section.tables("headers", |name: HeaderName, header| {
        let file = header.path("file", "The file that holds the value of the header NAME, which is sent to the agent.");
        let source = one_source(file, header.optional("env", "The variable that holds it instead."));
        if source.is_none() {
            header.reject("file", "set one of `file` and `env` to say where the header's value is");
        }
        Some(Header { name, prefix: "", source: source? })
    });
    let file = section.path("bearer_token_file", "The file that holds a bearer token for the agent.");
    let variable = section.optional("bearer_token_env", "The variable that holds it instead.");
    if file.is_some() && variable.is_some() {
        section.reject("bearer_token_env", "set this or `bearer_token_file`, not both");
    }
    let token = one_source(file, variable);
    if token.is_some() && headers.iter().any(|header| header.name == AUTHORIZATION) {
        section.reject("headers", "set an Authorization header or a bearer token, not both");
    }
    headers.extend(token.map(|source| Header { name: AUTHORIZATION, prefix: "Bearer ", source }));
    let ca = section.path("ca_file", "A PEM bundle to trust instead of the system's roots.");
    let certificate = section.path("client_cert_file", "A PEM certificate to show to the agent.");
    let key = section.path("client_key_file", "That certificate's key.");
    if certificate.is_some() != key.is_some() {
        section.reject("client_cert_file", "it goes together with `client_key_file`");
    }
    Credentials { headers, ca, client_certificate: certificate.zip(key) }
}

fn one_source(file: Option<PathBuf>, variable: Option<String>) -> Option<SecretSource> {
    file.map(SecretSource::File).xor(variable.map(SecretSource::Variable))
}

fn leaves_the_machine_in_the_clear(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    url.scheme() == "http" && !is_loopback
}
