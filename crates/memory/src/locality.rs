//! Where in the machine memory and devices are, so that traffic takes the shortest way.

#![allow(unsafe_code)]

use std::path::Path;

use crate::{Memory, system};

/// A place in the machine, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locality {
    /// Its NUMA node.
    pub node: Option<u64>,
    /// A PCI device's folder in sysfs, which names every bridge above it.
    pub bus: Option<String>,
}

impl Locality {
    /// Of the device with this folder in sysfs.
    pub fn of_device(folder: &Path) -> Self {
        let node = folder.join("numa_node").to_str().and_then(system::read_number);
        Self {
            node,
            bus: folder.canonicalize().ok().map(|path| path.to_string_lossy().into_owned()),
        }
    }

    /// Larger for places that are nearer: by NUMA node, and then by the bridges that they share.
    pub fn nearness(&self, other: &Self) -> (bool, usize) {
        let is_apart = self.node.zip(other.node).is_some_and(|(own, its)| own != its);
        let shared = self.bus.as_ref().zip(other.bus.as_ref()).map(|(own, its)| {
            own.split('/').zip(its.split('/')).take_while(|(own, its)| own == its).count()
        });
        (!is_apart, shared.unwrap_or(0))
    }
}

impl Memory {
    /// Where its first byte is.
    #[doc(hidden)]
    pub fn locality(&self) -> Locality {
        const NODE_OF_ADDRESS: libc::c_ulong = 1 | 2;
        if !self.device().is_host() {
            return self.device().locality();
        }
        let (mut node, mask) = (0 as libc::c_int, std::ptr::null_mut::<libc::c_ulong>());
        // SAFETY: the call writes only `node`, and checks the address.
        let code = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                mask,
                0,
                self.as_ptr(),
                NODE_OF_ADDRESS,
            )
        };
        Locality { node: (code == 0).then_some(node as u64), bus: None }
    }
}
