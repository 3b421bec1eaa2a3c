//! Fuzzes the target that `PARSER` names, after writing its seeds into the folder `CORPUS`.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use tensorweir_transfer::fuzz::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| match env::var("PARSER").as_deref() {
    Ok("session") => tensorweir_transfer::fuzz::SESSION,
    Ok("handle") => tensorweir_transfer::fuzz::HANDLE,
    Ok("manifest") => tensorweir_weights::fuzz::MANIFEST,
    Ok("post") => tensorweir_experts::fuzz::POST,
    Ok("nixl") => tensorweir_nixl::fuzz::METADATA,
    other => panic!("PARSER names no target: {other:?}"),
});

fn write_seeds() {
    let Ok(corpus) = env::var("CORPUS") else { return };
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(format!("{corpus}/seed-{index}"), seed).expect("the folder can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
