//! Findings, printed as they come or as one JSON document.

use std::fmt::Display;

use console::Style;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::output::{self, Outcome};
use crate::monitor::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Something is absent, and nothing suggests that it should be there.
    Note,
    /// It works, but slowly or only so far.
    Warning,
    /// It does not work.
    Problem,
}

#[derive(Serialize)]
pub(super) struct Finding {
    check: &'static str,
    status: Status,
    finding: String,
    remedy: Option<String>,
    facts: Value,
}

impl Finding {
    pub(super) fn ok(finding: impl Display) -> Self {
        let finding = finding.to_string();
        Self { check: "", status: Status::Ok, finding, remedy: None, facts: json!({}) }
    }

    pub(super) fn note(finding: impl Display) -> Self {
        Self { status: Status::Note, ..Self::ok(finding) }
    }

    pub(super) fn warning(finding: impl Display, remedy: impl Display) -> Self {
        Self { status: Status::Warning, remedy: Some(remedy.to_string()), ..Self::ok(finding) }
    }

    pub(super) fn problem(finding: impl Display, remedy: impl Display) -> Self {
        Self { status: Status::Problem, ..Self::warning(finding, remedy) }
    }

    /// With the figures that a script would otherwise cut out of the text.
    pub(super) fn with(self, facts: Value) -> Self {
        Self { facts, ..self }
    }

    fn text(&self) -> String {
        let (name, style) = match self.status {
            Status::Ok => ("ok", Style::new().green()),
            Status::Note => ("note", Style::new()),
            Status::Warning => ("warning", Style::new().yellow()),
            Status::Problem => ("PROBLEM", Style::new().red().bold()),
        };
        let remedy = self.remedy.iter().map(|remedy| format!("remedy: {remedy}"));
        let lines = self.finding.lines().map(str::to_owned).chain(remedy);
        let lines: Vec<_> = lines.map(|line| printable(&line)).collect();
        let body = lines.join(&format!("\n{:22}", ""));
        format!("{:<8} {:<12} {body}", style.apply_to(name), self.check)
    }
}

pub(super) struct Report {
    json: bool,
    findings: Vec<Finding>,
}

impl Report {
    /// From here on the library's warnings are kept, to become findings.
    pub(super) fn new(json: bool) -> Self {
        output::take_warnings();
        Self { json, findings: Vec::new() }
    }

    pub(super) fn add(&mut self, check: &'static str, finding: Finding) -> Outcome {
        let finding = Finding { check, ..finding };
        if !self.json {
            output::line(&finding.text())?;
        }
        self.findings.push(finding);
        Ok(())
    }

    /// Adds what the library has warned of since the last call.
    pub(super) fn add_warnings(&mut self, check: &'static str, remedy: &str) -> Outcome {
        let mut warnings = output::take_warnings().into_iter();
        warnings.try_for_each(|warning| self.add(check, Finding::warning(warning, remedy)))
    }

    /// Sums up, and returns the worst status.
    pub(super) fn finish(&self) -> Outcome<Status> {
        let count = |status| self.findings.iter().filter(|it| it.status == status).count();
        let (problems, warnings) = (count(Status::Problem), count(Status::Warning));
        if self.json {
            output::json(&json!({
                "version": env!("CARGO_PKG_VERSION"),
                "problems": problems,
                "warnings": warnings,
                "findings": self.findings,
            }))?;
        } else {
            let [problems, warnings] = [(problems, "problem"), (warnings, "warning")]
                .map(|(count, noun)| output::counted(count, noun, "s"));
            output::line(&format!("\n{problems}, {warnings}"))?;
        }
        Ok(self.findings.iter().map(|it| it.status).max().unwrap_or(Status::Ok))
    }
}
