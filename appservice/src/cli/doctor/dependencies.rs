//! The checks on the running programs, the homeserver and the agents.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use sotto_common::layout::Layout;
use tokio::time::timeout;

use super::{Checks, Outcome, problem};
use crate::{
    backend::{Backends, Check, Finding},
    config::Config,
    homeserver::Homeserver,
    model::{UserId, agent::Agent},
    service::admin::Running,
    sidecar::Sidecar,
};

const OLDEST_SYNAPSE: [u32; 2] = [1, 141];
/// Before it, a delayed event cannot be restarted or cancelled.
const OLDEST_FOR_OUTAGE_NOTICES: [u32; 2] = [1, 143];
const UPGRADE: &str = "upgrade to Synapse 1.141 or later";
/// It cannot be read from outside, so it is only pointed out.
const INVITE_LIMIT: &str = "by default Synapse takes five invites for one ghost in a few minutes; raise \
    `rc_invites.per_user` before a rollout";
const PATIENCE: Duration = Duration::from_secs(15);
const CONCURRENT_CHECKS: usize = 16;

pub(super) async fn check(checks: &mut Checks, layout: &Layout, config: &Config) -> Result<()> {
    let homeserver = config.homeserver()?;
    let is_running = checks.add(
        "appservice",
        match Running(layout).check("healthz").await {
            Ok(Some(())) => Ok("running, and able to commit".into()),
            Ok(None) => Err(problem("it is not running", "start it with `sotto up`")),
            Err(error) => Err(problem(error, "free some disk space, or bring PostgreSQL back; its log says which")),
        },
    );
    let is_known = checks.add("homeserver", in_time(version(&homeserver, config)).await)
        && checks.add("as_token", in_time(as_token(&homeserver, config)).await);
    if is_known && is_running {
        checks.add("hs_token", in_time(hs_token(&homeserver)).await);
    }
    if let Ok(Some(keys)) = Running(layout).needing_restart().await {
        require_restart(checks, "running appservice", &keys);
    }
    if is_known {
        checks.add("invites", Ok(INVITE_LIMIT.into()));
    }
    let sidecar = Sidecar::new(&config.sidecars, &config.folder).unwrap_or_else(|error| {
        checks.add("sidecar", Err(problem(error, "run `sotto certificates`, and give each process its pair")));
        None
    });
    let mut has_sidecar = false;
    for link in sidecar.iter().flat_map(Sidecar::links) {
        let remedy = "start `sotto-crypto serve` (`sotto up` does) and read its log; check `sidecar`, and over TCP the certificates";
        let status = async { link.status().await.map(|_| "answers".into()).map_err(|error| problem(error, remedy)) };
        let answers = checks.add(format!("sidecar {}", link.address), in_time(status).await);
        if answers && let Ok(Ok(keys)) = timeout(PATIENCE, link.needing_restart()).await {
            require_restart(checks, "running sidecar", &keys);
        }
        link.set_up(answers);
        has_sidecar |= answers;
    }
    if config.agents.is_empty() {
        checks.add("agents", Err(problem("there are none", "add one with `sotto agent add NAME URL`")));
    }
    let backends = Backends::new(0, None)?;
    let sidecar = sidecar.filter(|_| has_sidecar && is_known);
    let of_agent = async |agent: &Arc<Agent>| {
        let ghost = match &sidecar {
            Some(sidecar) => {
                Some((format!("ghost {}", agent.ghost), in_time(ghost(&homeserver, sidecar, &agent.ghost)).await))
            }
            None => None,
        };
        ghost.into_iter().chain([(format!("agent {}", agent.name), backend(&backends, agent).await)])
    };
    for (check, outcome) in stream::iter(config.agents.values())
        .map(of_agent)
        .buffered(CONCURRENT_CHECKS)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
    {
        checks.add(check, outcome);
    }
    Ok(())
}

fn require_restart(checks: &mut Checks, process: &str, keys: &[String]) {
    if !keys.is_empty() {
        checks.add(process, Err(problem(format!("it still has the earlier `{}`", keys.join("`, `")), "restart it")));
    }
}

async fn in_time(check: impl Future<Output = Outcome>) -> Outcome {
    timeout(PATIENCE, check).await.unwrap_or_else(|_| {
        Err(problem("no answer came in 15 s", "see whether it, or what it calls, is frozen or overloaded"))
    })
}

async fn version(homeserver: &Homeserver, config: &Config) -> Outcome {
    let remedy = "start Synapse, or set `homeserver` to the address of its client API";
    let software = homeserver.software().await.map_err(|error| problem(error, remedy))?;
    let version = software.strip_prefix("Synapse/");
    let numbers = version.map(|version| Vec::from_iter(version.split('.').take(2).flat_map(str::parse::<u32>)));
    let is_before = |oldest: [u32; 2]| numbers.as_ref().is_some_and(|numbers| numbers[..] < oldest[..]);
    if is_before(OLDEST_SYNAPSE) {
        return Err(problem(format!("{software} gives an appservice no devices"), UPGRADE));
    }
    if config.conduct.outage_notice_after.is_some()
        && (is_before(OLDEST_FOR_OUTAGE_NOTICES) || matches!(homeserver.has_delayed_events().await, Ok(false)))
    {
        let remedy = "run Synapse 1.143 or later with `max_event_delay_duration`, or remove `outage_notice_after`";
        return Err(problem("it cannot hold an outage notice back", remedy));
    }
    Ok(match version {
        Some(version) => format!("Synapse {version}"),
        None => "answers, and does not say which version it is; Sotto needs Synapse 1.141 or later".into(),
    })
}

async fn as_token(homeserver: &Homeserver, config: &Config) -> Outcome {
    let remedy = "list registration.yaml under `app_service_config_files` in homeserver.yaml, and restart Synapse";
    let (user, _) = homeserver.who_am_i(None).await.map_err(|error| problem(error, remedy))?;
    match user.server() {
        server if server == config.shared.namespace.server => Ok("accepted".into()),
        server => Err(problem(
            format!("the homeserver is called {server}"),
            "set `server_name` to that, in both settings files and in the registration's `regex`",
        )),
    }
}

async fn hs_token(homeserver: &Homeserver) -> Outcome {
    homeserver.ping().await.map(|()| "the homeserver's ping arrives".into()).map_err(|error| {
        let remedy = if error.is("M_BAD_STATUS") {
            "give Synapse the current registration.yaml and restart both; its `hs_token` differs, or its `url` leads elsewhere"
        } else if error.is("M_FORBIDDEN") {
            "set `appservice_id` to the `id` in the registration"
        } else {
            "set the registration's `url` to an address at which Synapse reaches `listen`, and restart Synapse"
        };
        problem(format!("the ping failed: {error}"), remedy)
    })
}

async fn ghost(homeserver: &Homeserver, sidecar: &Sidecar, ghost: &UserId) -> Outcome {
    let remedy = "make the registration's `regex` cover it: `ghost_prefix` has changed, or Sotto has not started since it was added";
    homeserver.who_am_i(Some((ghost, None))).await.map_err(|error| problem(error, remedy))?;
    if matches!(homeserver.may_set_display_name(ghost).await, Ok(false)) {
        let finding = "the homeserver refuses its display name, so the member list does not show that it is an agent";
        return Err(problem(finding, "set `enable_set_displayname: true` in homeserver.yaml"));
    }
    let device =
        sidecar.provision(ghost).await.map_err(|error| match (error.ghost_is_stopped(), error.to_string()) {
            (true, message) => match message.split_once(". ") {
                Some((finding, remedy)) => problem(finding, remedy),
                None => problem(message, "stop the sidecar, and run `sotto-crypto restore` or `sotto-crypto recover`"),
            },
            (false, message) => problem(
                message,
                "give sotto-crypto.toml the same `homeserver` and `as_token` as sotto.toml, and read the sidecar's log",
            ),
        })?;
    match homeserver.who_am_i(Some((ghost, Some(&device)))).await {
        Ok((_, Some(honoured))) if honoured == device => {
            Ok(format!("its device {device} and its identity agree with the homeserver"))
        }
        Ok(_) => Err(problem("the homeserver ignores the device that a request names", UPGRADE)),
        Err(error) => Err(problem(error, "stop the sidecar and run `sotto-crypto recover`")),
    }
}

async fn backend(backends: &Backends, agent: &Arc<Agent>) -> Outcome {
    let (mut findings, mut remedies) = (Vec::new(), Vec::new());
    for finding in backends.check(agent, Check::CardAndAddress).await {
        match finding {
            Finding::Note(note) => findings.push(note),
            Finding::Problem { finding, remedy } => {
                findings.push(finding);
                remedies.push(remedy);
            }
        }
    }
    if remedies.is_empty() { Ok(findings.join("; ")) } else { Err(problem(findings.join("; "), remedies.join("; "))) }
}
