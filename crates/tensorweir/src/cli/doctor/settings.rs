//! The `TENSORWEIR_` variables: those that are wrong, and those that nothing reads.

use serde_json::json;
use tensorweir_memory::settings;

use super::report::{Finding, Report};
use crate::cli::output::Outcome;

const CHECK: &str = "settings";
const PREFIX: &str = "TENSORWEIR_";
/// What the NIXL layer reads. They are no settings, and their values are never shown.
const FOR_NIXL: [&str; 2] = ["TENSORWEIR_HOST", "TENSORWEIR_SECRET"];

/// Returns the variables that are wrong. This process goes on with their defaults.
pub(super) fn check(report: &mut Report) -> Outcome<Vec<String>> {
    let known = settings::forgive();
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    let mut given: Vec<_> = std::env::vars_os().map(|it| (text(it.0), text(it.1))).collect();
    given.retain(|(name, value)| name.to_uppercase().starts_with(PREFIX) && !value.is_empty());
    given.sort();
    if given.is_empty() {
        report.add(CHECK, Finding::ok(format_args!("no {PREFIX} variable is set")))?;
    }
    for (name, value) in &given {
        let finding = match known.iter().find(|(variable, _)| variable == name) {
            Some((_, None)) => Finding::ok(format_args!("{name}={}", value.trim())),
            Some((_, Some(error))) => Finding::problem(
                error,
                "correct it or unset it; until then every engine and allocation fails",
            ),
            None if FOR_NIXL.contains(&&name[..]) => Finding::ok(format_args!("{name} is set")),
            None => {
                let names = known.iter().map(|(variable, _)| &variable[..]).chain(FOR_NIXL);
                let remedy = match nearest(&name.to_uppercase(), names) {
                    Some(meant) => format!("rename it to {meant}, if that is what was meant"),
                    None => {
                        "unset it, or look its name up in the manual's table of settings".into()
                    }
                };
                Finding::warning(format_args!("{name:?} is no setting, and is ignored"), remedy)
            }
        };
        report.add(CHECK, finding.with(json!({ "variable": name })))?;
    }
    Ok(known.into_iter().filter_map(|(variable, wrong)| wrong.map(|_| variable)).collect())
}

fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let own = |name: &str| name.trim_start_matches(PREFIX).to_owned();
    let scored = names.map(|name| (strsim::sorensen_dice(&own(typed), &own(name)), name));
    let (likeness, name) = scored.max_by(|one, other| one.0.total_cmp(&other.0))?;
    (likeness > 0.5).then_some(name)
}
