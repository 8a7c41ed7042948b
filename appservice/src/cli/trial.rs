//! `sotto agent try`: one call with no room and no ledger, by the same steps that a job takes.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use sotto_common::{commands, layout::Layout};
use uuid::Uuid;

use super::report::printable;
use crate::{
    backend::{Backends, Exchange, Request, SendPermit},
    clock,
    config::Config,
    memory::Allowance,
    model::{
        Private, UserId,
        agent::Agent,
        failure::Failure,
        job::{AgentIds, JobEnd, Outcome},
        outgoing::Body,
        placeholder::Placeholder,
        transcript::{Earlier, Transcript},
    },
    policy::{
        next_step::{Read, Step, next_step},
        presentation::Presentation,
    },
};

pub async fn run(layout: &Layout, name: &str, text: String) -> Result<()> {
    let config = Config::load(layout)?;
    let agent = config.agents.values().find(|agent| agent.name == name);
    let agent = agent.with_context(|| format!("there is no agent called `{name}`"))?;
    let asker = format!("@sotto-try:{}", config.shared.namespace.server).parse()?;
    let presentation = Presentation::new(Some(agent), false);
    let backends = Backends::new(1, Some(print))?;

    let mut exchange = match start(&backends, agent, asker, Private(text)).await {
        Ok(exchange) => exchange,
        Err(failure) => return report_failure(&presentation, failure, &Private::default()),
    };
    let called_at = clock::now();
    let mut placeholder = Placeholder::default();
    loop {
        let read = match next_step(&exchange.situation(true, called_at, &agent.timeouts), clock::now()) {
            Step::Read(read) => read,
            Step::Release { until } => Read::PollAfter(until.since(clock::now())),
            Step::ShowDraft => {
                let next = presentation.placeholder(&exchange.transcript, &placeholder);
                exchange.draft_was_shown(next.has_news());
                if next != placeholder && next.has_news() {
                    print_bodies("A room would see, for now:", &[next.body()]);
                }
                placeholder = next;
                continue;
            }
            Step::Ask => {
                let question = presentation.question(&exchange.transcript);
                print_bodies("A room would be asked:", &[question.preamble, question.bodies].concat());
                // Nobody is going to answer it.
                let _ = exchange.cancel(SendPermit::Trial).await;
                return Ok(());
            }
            Step::Finish => return report(&presentation.outcome(&exchange.transcript), exchange.transcript.error()),
            Step::GiveUp(end) => {
                let failure = exchange.failure_for(end).unwrap_or(Failure::new(end, "the task's time is up"));
                return report_failure(&presentation, failure, &exchange.transcript.draft());
            }
            step @ (Step::RecordTask | Step::ApplyControl) => bail!("there is no job for the step {step:?}"),
        };
        if let Err(failure) = exchange.read(read).await {
            return report_failure(&presentation, failure, &exchange.transcript.draft());
        }
    }
}

async fn start(
    backends: &Backends,
    agent: &Arc<Agent>,
    asker: UserId,
    text: Private<String>,
) -> Result<Exchange, Failure> {
    let backend = backends.of(agent).await?;
    let message_id = Uuid::from_u128(rand::random());
    let context_id = agent.protocol.first_context_id(message_id);
    let allowance = Allowance::unshared(agent.ghost.clone());
    let request = Request {
        message_id,
        context_id,
        asker: asker.clone(),
        asker_name: None,
        texts: vec![text.clone()],
        files: Vec::new(),
        reserved: None,
        allowance: allowance.clone(),
    };
    let updates = backend.start(request, SendPermit::Trial).await?;
    let transcript = Transcript::new(AgentIds::default(), Earlier { prompt: text, ..Earlier::default() });
    Ok(Exchange::new(backend, asker, allowance, transcript, Some(updates), clock::now()))
}

fn report_failure(presentation: &Presentation, failure: Failure, draft: &Private<String>) -> Result<()> {
    report(&presentation.interruption(failure.end, draft, failure.words.as_ref()), None).context(failure)
}

fn report(outcome: &Outcome, error: Option<Private<String>>) -> Result<()> {
    print_bodies("A room would see:", &outcome.bodies);
    for file in &outcome.files {
        print(&format!("[{}: {}, {} bytes]", file.name.0, file.media_type.0, file.bytes.0.len()));
    }
    if outcome.end == JobEnd::Answered {
        return Ok(());
    }
    error.iter().for_each(|error| print(&format!("\nThe agent's own words: {}", error.0)));
    bail!("a job would end as {}", outcome.end)
}

fn print_bodies(title: &str, bodies: &[Body]) {
    print(&format!("\n{title}"));
    bodies.iter().for_each(|body| print(&format!("{}\n", body.plain.0)));
}

fn print(text: &str) {
    // A reader that has gone away must not stop a call that is under way.
    let _ = commands::print((printable(text) + "\n").as_bytes());
}
