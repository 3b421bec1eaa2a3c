//! Finding each weight of a target among the manifests, and all that is wrong with it.

use std::collections::HashMap;

use tensorweir_memory::{Count, Error, Result};
use tensorweir_transfer::DType;

use super::cover::{Cell, Cover, Fault, MAX_STEPS, Source};
use crate::Manifest;
use crate::layout::{Entry, Layout, refuse};

/// The cells of the whole target, or an error that lists every mismatch.
pub(super) fn cells(manifests: &[Manifest], target: &Layout) -> Result<Vec<Cell>> {
    let mut published: HashMap<&str, Vec<Source<'_>>> =
        target.entries.iter().map(|entry| (&*entry.name, Vec::new())).collect();
    for (rank, manifest) in manifests.iter().enumerate() {
        let Layout { entries, forms } = manifest.layout();
        for Entry { name, tensor, part } in entries {
            if let Some(sources) = published.get_mut(&**name) {
                sources.push(Source { rank, tensor: *tensor, dtype: &forms[*tensor].0, part });
            }
        }
    }
    // A tied tensor is filled through the first of its names that is published.
    let mut filled_by = vec![None; target.forms.len()];
    for entry in target.entries.iter().filter(|entry| !published[&*entry.name].is_empty()) {
        filled_by[entry.tensor].get_or_insert(entry);
    }
    let holding = |entry: &Entry| {
        published[&*entry.name].iter().copied().filter(|it| !it.part.is_empty()).collect::<Vec<_>>()
    };

    let (mut cover, mut problems) = (Cover::default(), Vec::new());
    for entry in &target.entries {
        let Entry { name, tensor, part } = entry;
        let mut report = |problem: String| problems.push(format!("{name:?}: {problem}"));
        let Some(first) = filled_by[*tensor] else {
            report("it is missing: no trainer has published that name".to_owned());
            continue;
        };
        let (sources, dtype) = (&published[&**name], &target.forms[*tensor].0);
        let differences = [dtype_difference(dtype, sources), shape_difference(entry, sources)];
        if differences.iter().any(Option::is_some) {
            differences.into_iter().flatten().for_each(report);
        } else if sources.is_empty() || part.is_empty() || dtype.size_bytes() == 0 {
            continue;
        } else if !std::ptr::eq(first, entry) {
            let (ours, theirs) = (holding(entry), holding(first));
            let key = |it: &Source<'_>| (it.rank, it.tensor, it.part.runs.clone());
            if part.runs != first.part.runs || !ours.iter().map(key).eq(theirs.iter().map(key)) {
                report(format!(
                    "it is tied to {:?} here, but they are published apart; leave one of them out",
                    first.name
                ));
            }
        } else {
            match cover.add(*tensor, part, dtype.size_bytes(), &holding(entry)) {
                Ok(()) => {}
                Err(Fault::Gap(gap)) => report(format!(
                    "no trainer holds its part {gap:?}; is a rank's manifest missing?"
                )),
                Err(Fault::TooIntricate) => {
                    return Err(Error::invalid(format_args!(
                        "the target and the manifests meet in more than the limit of {} pieces",
                        Count(MAX_STEPS as u64)
                    )));
                }
            }
        }
    }
    refuse("the target does not match the published weights", &problems).map(|()| cover.cells)
}

fn dtype_difference(dtype: &DType, sources: &[Source<'_>]) -> Option<String> {
    let Source { rank, dtype: theirs, .. } = sources.iter().find(|it| it.dtype != dtype)?;
    Some(format!("its dtype is {dtype} here and {theirs} on trainer {rank}"))
}

fn shape_difference(entry: &Entry, sources: &[Source<'_>]) -> Option<String> {
    let parts = || sources.iter().map(|it| (Some(it.rank), it.part)).chain([(None, &entry.part)]);
    let side =
        |rank: Option<usize>| rank.map_or("here".to_owned(), |it| format!("on trainer {it}"));
    let Some((known_to, whole)) = parts().rev().find_map(|(at, it)| Some((at, it.whole.as_ref()?)))
    else {
        let dims = entry.part.runs.len();
        let (rank, other) = parts().find(|(_, part)| part.runs.len() != dims)?;
        return Some(format!(
            "it has {dims} dimensions here and {} {}",
            other.runs.len(),
            side(rank)
        ));
    };
    parts().find_map(|(rank, part)| {
        let sides = || (side(known_to), side(rank));
        match &part.whole {
            Some(other) => (other != whole).then(sides).map(|(one, another)| {
                format!("its shape is {whole:?} {one} and {other:?} {another}")
            }),
            None => (!part.fits(whole)).then(sides).map(|(one, another)| {
                format!(
                    "its shape is {whole:?} {one}, and its part {:?} {another} is outside",
                    part.bounds()
                )
            }),
        }
    })
}
