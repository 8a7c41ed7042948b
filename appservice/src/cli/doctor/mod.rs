//! `sotto doctor`: follows the path of an answer, and gives each failure its remedy.

mod dependencies;
mod files;

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::report::Report;
use crate::config::Config;

#[derive(Serialize)]
struct Check {
    check: String,
    ok: bool,
    finding: String,
    remedy: Option<String>,
}

struct Problem {
    finding: String,
    remedy: String,
}

fn problem(finding: impl Display, remedy: impl Display) -> Problem {
    Problem { finding: format!("{finding:#}"), remedy: remedy.to_string() }
}

/// What was found, either way.
type Outcome = Result<String, Problem>;

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    /// Returns whether it passed, so that what depends on it can be left out.
    fn add(&mut self, check: impl Display, outcome: Outcome) -> bool {
        let (check, ok) = (check.to_string(), outcome.is_ok());
        let (finding, remedy) =
            outcome.map_or_else(|problem| (problem.finding, Some(problem.remedy)), |finding| (finding, None));
        self.0.push(Check { check, ok, finding, remedy });
        ok
    }
}

pub async fn run(report: Report) -> Result<()> {
    let (layout, mut checks) = (report.dir.layout(), Checks::default());
    match Config::load(&layout) {
        Ok(config) => {
            let doubts = config.doubts().join("; ");
            let remedy = "name a person by their user ID, or a server by its whole name";
            checks.add("settings", if doubts.is_empty() { Ok("valid".into()) } else { Err(problem(doubts, remedy)) });
            files::check(&mut checks, &layout, &config).await;
            dependencies::check(&mut checks, &layout, &config).await?;
        }
        Err(error) => {
            _ = checks.add("settings", Err(problem(error, "mend those lines; `sotto settings` describes every key")))
        }
    }
    let line = |Check { check, finding, remedy, .. }: &Check| match remedy {
        None => format!("ok    {check}: {finding}"),
        Some(remedy) => format!("FAIL  {check}: {finding}\n      Remedy: {remedy}"),
    };
    report.print(&checks.0, || Vec::from_iter(checks.0.iter().map(line)).join("\n"))?;
    let failures = checks.0.iter().filter(|check| !check.ok).count();
    ensure!(failures == 0, "{failures} of {} checks failed; those that depend on them were left out", checks.0.len());
    Ok(())
}
