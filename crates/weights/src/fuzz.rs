//! Fuzz targets: a manifest's bytes, and a pull's plan from any manifests into any target.

use tensorweir_transfer::fuzz::{Target, encode, handle_of, plan, resealed};
use tensorweir_transfer::{DType, Handle, Tensor};

use crate::layout::{Entry, Layout};
use crate::plan::Plan;
use crate::version::STATUS_BYTES;
use crate::{Manifest, Placement, Shard, Weight};

/// Manifests, and plans that must fill every byte of their target once.
pub const MANIFEST: Target = Target { run, seeds };

/// Each rank's handle and entries, and each wanted weight's name, shape and offset.
type Pull = (Vec<(Vec<u8>, Vec<Entry>)>, Vec<(String, Vec<u8>, Vec<usize>)>);

fn zeros(shape: Vec<usize>) -> Option<Tensor> {
    let count = shape.iter().try_fold(1, |count: usize, &len| count.checked_mul(len));
    let bytes = vec![0; 2 * count.filter(|&count| count <= 4096)?];
    Tensor::new(bytes.into(), shape, DType::BF16).ok()
}

fn run(input: &[u8]) -> Option<()> {
    if let Ok(manifest) = Manifest::from_bytes(&resealed(input)) {
        assert_eq!(manifest.weights().count(), manifest.layout().entries.len());
        return Some(());
    }
    let (ranks, wanted): Pull = postcard::from_bytes(input).ok()?;
    let manifest = |(handle, entries): &(Vec<u8>, Vec<Entry>)| {
        Manifest::new(&Handle::from_bytes(&resealed(handle)).ok()?, entries).ok()
    };
    let manifests = ranks.iter().map(manifest).collect::<Option<Vec<_>>>();
    let weight = |(name, shape, offset): (String, Vec<u8>, Vec<usize>)| {
        let tensor = zeros(shape.into_iter().map(usize::from).collect())?;
        Some(Weight::new(name, &tensor).placed(Placement::at(offset)))
    };
    let weights = wanted.into_iter().map(weight).collect::<Option<Vec<_>>>()?;
    let (layout, tensors) = Layout::of(&weights).ok()?;
    let planned = Plan::new(&manifests.filter(|all| !all.is_empty())?, &layout).ok()?;

    let moved = |batch| plan(batch).expect("the engine accepts every batch");
    let moved_bytes: u64 = planned.batches(&tensors).into_iter().map(moved).sum();
    let target_bytes: usize = tensors.iter().map(|tensor| tensor.memory().len_bytes()).sum();
    assert_eq!([moved_bytes, planned.len_bytes], [target_bytes as u64; 2]);
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let rank = |index| {
        let shards = vec![Shard { dim: 0, count: 2, index, split_factor: 2 }];
        let [half, all] =
            [vec![4, 3], vec![2, 3, 2]].map(|shape| zeros(shape).expect("it is small"));
        let half = Weight::new("a", &half).placed(Placement::Sharded { whole: vec![8, 3], shards });
        let weights = [half, Weight::new("b", &all), Weight::new("c", &all)];
        let (layout, mut tensors) = Layout::of(&weights).expect("they fit");
        tensors.push(vec![0; STATUS_BYTES].into());
        (handle_of(tensors), layout.entries)
    };
    let ranks = [rank(0), rank(1)];
    let manifest = Manifest::new(&ranks[0].0, &ranks[0].1).expect("it is sound");
    let ranks = ranks.map(|(handle, entries)| (handle.to_bytes(), entries)).to_vec();
    let wanted =
        vec![("a".into(), vec![6, 2], vec![1, 1]), ("c".into(), vec![2, 2, 1], vec![0, 1, 1])];
    let pull: Pull = (ranks, wanted);
    vec![manifest.as_bytes().to_vec(), encode(&pull)]
}

#[test]
fn the_seeds_are_accepted() {
    MANIFEST.check_seeds();
}
