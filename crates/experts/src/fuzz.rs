//! A fuzz target: another rank's heading and post, and the route that its letter makes.

use tensorweir_memory::Error;
use tensorweir_transfer::DType;
use tensorweir_transfer::fuzz::{Target, encode};

use crate::post::{Fault, Heading, Parcel, Post, Step, judge};
use crate::route::{Placement, Sorted};
use crate::{Geometry, Needs};

/// A dispatch between two ranks, as the first hears it.
pub const POST: Target = Target { run, seeds };

fn heading(step: Step, fault: Option<Fault>) -> Heading {
    let (geometry, needs) = (Geometry::new(8, 2, 64, DType::BF16), Needs::default());
    Heading { step, geometry, layer: [0; 2], needs, follows_failure: false, fault }
}

fn sorted(rank: usize) -> Sorted {
    Sorted::new(Placement::new(rank, 2, 8), 2, vec![0, 5, 1, 3, 7, 6], vec![0.5; 6])
}

fn run(input: &[u8]) -> Option<()> {
    let (own, names) = (heading(Step::Dispatch, None), ["rank 0".into(), "rank 1".into()]);
    let (its, rest): (Heading, _) = postcard::take_from_bytes(input).ok()?;
    match judge(&[&own, &its], &names) {
        Ok(_) => {
            assert!(its.step == own.step && its.geometry == own.geometry && its.fault.is_none())
        }
        Err(error) => {
            assert!(!error.to_string().contains(|it: char| it.is_control() && it != '\n'))
        }
    }
    let Post { letter, .. } = postcard::from_bytes(rest).ok()?;
    let Parcel::Enclosed(letter) = letter else { return None };
    let plan =
        sorted(0).merge(&[Vec::new(), bytemuck::pod_collect_to_vec(&letter)], &names).ok()?;

    // Every row has exactly one link.
    let numbers: Vec<_> = (0..plan.rows() as u32).collect();
    let mut linked = [0, 1].map(|rank| plan.pick(bytemuck::cast_slice(&numbers), rank)).concat();
    linked.sort_unstable();
    assert_eq!(linked, numbers);
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let letter = sorted(1).letter(0);
    let letter = Parcel::Enclosed(bytemuck::cast_slice(&letter).into());
    let rows = Parcel::Shelved { handle: b"handle", offset_bytes: 0, len_bytes: 256 };
    let post = Post { letter, rows, cannot_map: false };
    let (combine, fault) =
        (Step::Combine { of: 1, weighted: true }, Fault::new(&Error::invalid("x")));
    let headings =
        [heading(Step::Dispatch, None), heading(combine, None), heading(combine, Some(fault))];
    headings.iter().map(|heading| encode(&(heading, &post))).collect()
}

#[test]
fn the_seeds_are_accepted() {
    POST.check_seeds();
}
