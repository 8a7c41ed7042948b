//! Finds what stands between Sotto and an A2A agent, without running it.

use url::Url;

use super::{A2a, dialect::Call};
use crate::{
    backend::{Finding, Request, Task},
    memory::Allowance,
    model::{UserId, failure::Failure, job::JobEnd},
};

impl A2a {
    pub(super) fn card_findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.missing_extensions().map(|finding| Finding::Problem {
            finding,
            remedy:
                "list them under `extensions` if the agent needs no more than to be told; Sotto implements none".into(),
        }));
        findings.extend(self.missing_input_modes(["text/plain"].into_iter()).map(Finding::Note));
        findings
    }

    /// Adds what the card suggests to the detail of an agent's refusal.
    pub(super) fn with_what_is_missing(&self, mut failure: Failure, request: &Request) -> Failure {
        if matches!(failure.end, JobEnd::AgentRefused | JobEnd::ExtensionRequired | JobEnd::ContentRefused) {
            let files = request.files.iter().map(|file| &*file.media_type.0);
            let sent = request.texts.first().map(|_| "text/plain").into_iter().chain(files);
            for missing in self.missing_extensions().into_iter().chain(self.missing_input_modes(sent)) {
                failure.detail = format!("{}; {missing}", failure.detail);
            }
        }
        failure
    }

    pub(super) async fn address_finding(&self) -> Option<Finding> {
        let mut working_path = None;
        if let Some(other) = &self.card.other_endpoint {
            working_path = self.try_endpoint(other).await.ok().map(|()| other.path());
        }
        match (self.try_endpoint(&self.card.endpoint).await, working_path) {
            (Ok(()), path) => {
                path.map(|path| Finding::Note(format!("its card names the path {path}, which also works")))
            }
            (Err(failure), Some(path)) => Some(Finding::Problem {
                finding: format!("{failure}, but its card names the path {path}, which works"),
                remedy: format!("change the path of its `url` to {path}"),
            }),
            (Err(failure), None) => Some(Finding::of(&failure)),
        }
    }

    /// Asks for a task that does not exist. Any A2A error shows that an agent is there and has let Sotto in.
    async fn try_endpoint(&self, endpoint: &Url) -> Result<(), Failure> {
        let asker: UserId =
            "@sotto-doctor:invalid".parse().map_err(|error| Failure::new(JobEnd::CardUnusable, error))?;
        let allowance = &Allowance::unshared(asker.clone());
        let task = Task { id: &uuid::Uuid::from_u128(rand::random()).to_string(), asker: &asker, allowance };
        match self.ask(Call::Get { task, history_length: Some(0) }, endpoint).await {
            Err(failure)
                if !matches!(failure.end, JobEnd::TaskLost | JobEnd::AgentRefused | JobEnd::ExtensionRequired) =>
            {
                Err(failure)
            }
            _ => Ok(()),
        }
    }

    fn missing_extensions(&self) -> Option<String> {
        let missing = self.card.required_extensions.iter().filter(|uri| !self.extensions.contains(uri));
        listed(missing.map(String::as_str)).map(|missing| format!("its card requires the extensions {missing}"))
    }

    /// Cards often list less than their agent takes, so this refuses nothing.
    fn missing_input_modes<'a>(&self, sent: impl Iterator<Item = &'a str>) -> Option<String> {
        let modes = &self.card.input_modes;
        let covers = |mode: &str, media_type: &str| {
            let mode = mode.split(';').next().unwrap_or_default().trim().trim_end_matches(['*', '/']);
            mode.is_empty() || mode == media_type || media_type.split('/').next() == Some(mode)
        };
        let missing = sent.filter(|media_type| !modes.is_empty() && !modes.iter().any(|mode| covers(mode, media_type)));
        listed(missing).map(|missing| format!("its card lists the input modes {}, and not {missing}", modes.join(", ")))
    }
}

fn listed<'a>(items: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(Vec::from_iter(items).join(", ")).filter(|list| !list.is_empty())
}
