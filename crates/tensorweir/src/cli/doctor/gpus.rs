//! GPUs: whether each can be started, written and read, and can have the pool pinned for it.

use std::path::Path;

use serde_json::json;

use super::report::{Finding, Report};
use crate::cli::bench::{Buffer, Place};
use crate::cli::output::Outcome;
use crate::{Bytes, Device, Result};

const CHECK: &str = "gpu";
const TRIAL_BYTES: usize = 1 << 20;
const DRIVER: &str = "/proc/driver/nvidia";

/// Returns those that work.
pub(super) fn check(report: &mut Report) -> Outcome<Vec<Device>> {
    let devices = match Device::gpus() {
        Ok(devices) => devices,
        Err(error) => {
            let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|it| it.is_empty());
            let finding = match Path::new("/dev/nvidiactl").exists() && !is_hidden {
                true => Finding::problem(
                    error,
                    "install a driver for CUDA 12 or later whose library matches the kernel's \
                     module, and check CUDA_VISIBLE_DEVICES; Docker needs --gpus",
                ),
                false => Finding::note(error),
            };
            return report.add(CHECK, finding).map(|()| Vec::new());
        }
    };
    let mut working = Vec::new();
    for device in devices {
        let tried = try_gpu(device).inspect(|_| working.push(device)).unwrap_or_else(|error| {
            let remedy = "see in `nvidia-smi` whether it is full, in exclusive mode or has failed";
            Finding::problem(format_args!("{device}: {error}"), remedy)
        });
        report.add(CHECK, tried)?;
        report.add_warnings(CHECK, "raise TENSORWEIR_LIMIT_LOCKED_BYTES, or free host memory")?;
    }
    for variable in ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"] {
        let value = std::env::var(variable).unwrap_or_default().to_lowercase().replace(' ', "");
        if ["expandable_segments:true", "cudamallocasync"].iter().any(|it| value.contains(it)) {
            let seen = format!("with this {variable}, peers cannot map torch's GPU tensors");
            let remedy = "allocate those that peers reach with tensorweir.torch.empty";
            report.add(CHECK, Finding::warning(seen, remedy))?;
        }
    }
    Ok(working)
}

/// Its name, which the driver lists under its PCI address.
fn model(bus: &str) -> Option<String> {
    let file = Path::new(DRIVER).join("gpus").join(Path::new(bus).file_name()?).join("information");
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
}

fn try_gpu(device: Device) -> Result<Finding> {
    let (free, buffer) = (device.free_bytes()?, Buffer::new(Place::Gpu(device), TRIAL_BYTES)?);
    buffer.fill(1, TRIAL_BYTES)?;
    buffer.check(1, TRIAL_BYTES)?;
    let pins_pool = device.allocate_pinned(TRIAL_BYTES, "tensorweir doctor")?.slab().is_some();
    let place = buffer.memory.locality();
    let model = place.bus.as_deref().and_then(model);
    let mut parts = vec![device.to_string()];
    parts.extend(model.clone());
    parts.push(format!("{} free", Bytes(free)));
    parts.extend(place.node.map(|node| format!("NUMA node {node}")));
    let pinned = if pins_pool { ", and the pool can be pinned" } else { "" };
    let seen = format!("{}; bytes came back as they went{pinned}", parts.join(", "));
    Ok(Finding::ok(seen).with(json!({
        "device": device.to_string(),
        "model": model,
        "free_bytes": free,
        "numa_node": place.node,
        "pins_pool": pins_pool,
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_works_is_described() {
        let finding = serde_json::to_value(try_gpu(Device::Simulated(1)).unwrap()).unwrap();
        assert_eq!(finding["status"], "ok");
        assert_eq!(finding["facts"]["device"], "simulated:1");
        assert_eq!(finding["facts"]["pins_pool"], true);
    }
}
