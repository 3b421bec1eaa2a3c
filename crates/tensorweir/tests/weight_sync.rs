//! The `weight_sync` example, run as a user runs it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use safetensors::tensor::{Dtype, TensorView};

/// Cargo builds the example if need be. Without Cargo, it lies beside the tests' folder.
fn example() -> Command {
    let Some(cargo) = env::var_os("CARGO") else {
        let tests = env::current_exe().unwrap();
        return Command::new(tests.with_file_name("../examples/weight_sync"));
    };
    let mut command = Command::new(cargo);
    command.args(["run", "--quiet", "--offline", "--example", "weight_sync", "--"]);
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    command
}

/// Runs the example, and returns its exit status and all that it printed.
fn run(args: &[&str]) -> (i32, String) {
    let output = example().args(args).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!printed.contains('\x1b') && !printed.contains("panicked"), "{printed:?}");
    (output.status.code().unwrap(), printed)
}

#[track_caller]
fn assert_prints(args: &[&str], status: i32, parts: &[&str]) {
    let (found, printed) = run(args);
    assert!(
        found == status && parts.iter().all(|part| printed.contains(part)),
        "{found}: {printed}"
    );
}

fn file(name: &str, bytes: &[u8]) -> String {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("weight_sync-{name}"));
    fs::write(&path, bytes).unwrap();
    path.into_os_string().into_string().unwrap()
}

fn with_header(json: &str) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat()
}

/// Every dtype, an empty tensor, a scalar, and a name that would clear the terminal.
fn checkpoint() -> Vec<u8> {
    use Dtype::*;
    let dtypes = [
        BOOL,
        F4,
        F6_E2M3,
        F6_E3M2,
        U8,
        I8,
        F8_E5M2,
        F8_E4M3,
        F8_E8M0,
        F8_E4M3FNUZ,
        F8_E5M2FNUZ,
        I16,
        U16,
        F16,
        BF16,
        I32,
        U32,
        F32,
        C64,
        F64,
        I64,
        U64,
    ];
    let data: Vec<u8> = (0..=255).collect();
    let tensor = |name: &str, dtype: Dtype, shape: &[usize]| {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.to_owned(), TensorView::new(dtype, shape.to_vec(), &data[..len]).unwrap())
    };
    let odd =
        [tensor("empty", F32, &[3, 0]), tensor("scalar", F64, &[]), tensor("\x1b[2J", F32, &[64])];
    let typed = dtypes.map(|dtype| tensor(&dtype.to_string(), dtype, &[2, 4]));
    safetensors::serialize(odd.into_iter().chain(typed), None).unwrap()
}

#[test]
fn without_an_argument_it_syncs_a_model_of_its_own() {
    assert_prints(&[], 0, &["all match", "shm", "GB/s", "pool_bytes"]);
}

#[test]
fn every_kind_of_tensor_is_pulled_and_names_are_escaped() {
    assert_prints(&[&file("all", &checkpoint())], 0, &[" 25, ", "all match", r"\u{1b}[2J"]);
    assert_prints(&[&file("none", &with_header("{}"))], 0, &[" 0, 0 B"]);
}

#[test]
fn a_file_that_is_no_checkpoint_is_refused_with_the_cause() {
    let whole = checkpoint();
    let gap = r#"{"\u001b[2J": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}}"#;
    for (path, cause) in [
        (file("empty", b"") + ".missing", "No such file"),
        (env!("CARGO_TARGET_TMPDIR").to_owned(), "a directory"),
        (file("empty", b""), "not a safetensors file"),
        (file("zip", b"PK\x03\x04\0\0\x08\x08 and so on"), "not a safetensors file"),
        (file("gap", &with_header(gap)), "invalid offset"),
        (file("lfs", b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (file("cut-header", &whole[..100]), "truncated"),
        (file("cut-data", &whole[..whole.len() - 1]), "truncated"),
        (file("long", &[&whole[..], &[0]].concat()), "too long"),
    ] {
        assert_prints(&[&path], 1, &[&path, cause]);
    }
}

#[test]
fn help_succeeds_and_wrong_arguments_do_not() {
    assert_prints(&["--help"], 0, &["usage:"]);
    assert_prints(&["--fast"], 2, &["usage:"]);
    assert_prints(&["one", "two"], 2, &["usage:"]);
}
