//! The binary that `cargo install` gives. The Python tests try the same code more deeply.

use std::process::{Command, Stdio};

use serde_json::Value;
use tensorweir::{Engine, Path, RegionOptions, Role, Tensor};
use tensorweir_memory::ledger::{self, Resource};

fn command(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorweir"));
    command.args(words.split_whitespace());
    command
}

fn report(words: &str) -> Value {
    let output = command(words).arg("--json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn find(list: &Value, key: &str, wanted: impl Into<Value>) -> Value {
    let wanted = wanted.into();
    list.as_array().unwrap().iter().find(|it| it[key] == wanted).cloned().unwrap_or_default()
}

#[test]
fn doctor_and_bench_start_a_second_process() {
    assert_eq!(find(&report("doctor")["findings"], "check", "path")["facts"]["path"], "shm");
    assert_eq!(
        find(&report("bench -s 4k -n 10 -t shm")["results"], "op", "write")["transfers"],
        10
    );
}

#[test]
fn top_shows_the_counters_that_this_process_has() {
    let engine = Engine::new().unwrap();
    let region =
        engine.register(Tensor::from(vec![1; 500]), RegionOptions::read_only("it")).unwrap();
    engine.read(region.handle(), Tensor::from(vec![0; 500])).unwrap().wait().unwrap();
    let own = find(&report("top -i 1ms")["processes"], "pid", std::process::id());
    for role in [Role::Caller, Role::Owner] {
        assert_eq!(tensorweir::counters().get(role, Path::Shm).unwrap().bytes_read, 500);
        assert_eq!(find(&own["counters"], "role", role.name())["bytes_read"], 500);
    }
}

#[test]
fn top_totals_a_nic_while_it_is_held() {
    let nic = format!("nic_{}", std::process::id());
    ledger::set_device_limit(Resource::QueuePairs, &nic, Some(10));
    let claim = ledger::claim(Resource::QueuePairs, &nic, "rails", 4).unwrap();
    let total = || find(&report("top -i 1ms")["nics"], "nic", &nic[..]);
    assert_eq!(["used", "limit", "processes"].map(|key| total()[key].clone()), [4, 10, 1]);
    let line = format!("tensorweir_nic_used{{nic=\"{nic}\",resource=\"queue_pairs\"}} 4\n");
    assert!(tensorweir::host_metrics().unwrap().contains(&line));
    drop(claim);
    assert_eq!(total()["used"], 0);
}

#[test]
fn wrong_arguments_end_with_2_and_name_the_cause() {
    for (words, cause) in [
        ("", "Usage"),
        ("docter", "doctor"),
        ("bench -s 4 parsecs", "\"4parsecs\" is not a size"),
        ("bench -s 1EiB -b 1000", "more than any machine has"),
        ("bench -d soon", "not a time"),
        ("bench --depth 0", "1..=4096"),
        ("bench -t ucx", "there are: cuda-ipc"),
        ("bench -m cpu", "pool, plain"),
        ("bench --nic none_such", "there is no NIC \"none_such\""),
        ("bench --connect node7", "needs the token"),
        ("bench --connect -", "needs the token"),
        ("bench --listen 7000", "no host"),
        ("bench --listen 127.0.0.1:http", "a wrong port"),
        ("bench --listen 127.0.0.1 -s 4k", "cannot be used with"),
        ("bench --keep", "--listen"),
        ("top --prometheus --json", "cannot be used with"),
        ("top --once --follow", "cannot be used with"),
    ] {
        let output = command(words).stdin(Stdio::null()).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(complaint.contains(cause), "{words}: {complaint}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{words}");
    }
}

#[test]
fn output_that_cannot_be_written_is_no_success() {
    for words in ["--help", "doctor", "top", "bench -s 4k -n 1"] {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        // A process that another test is starting may hold the other end for a moment.
        while std::io::Write::write(&mut &closed, b".").is_ok() {
            std::thread::yield_now();
        }
        // Where huge pages are denied, the benchmark would rightly warn of it.
        let output =
            command(words).env("TENSORWEIR_HUGE_PAGES", "0").stdout(closed).output().unwrap();
        assert_eq!((output.status.code(), output.stderr.len()), (Some(141), 0), "{words}");

        let full = std::fs::File::create("/dev/full").unwrap();
        let output = command(words).stdout(full).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{words}");
        assert_eq!(output.status.code(), Some(1), "{words}");
    }
}
