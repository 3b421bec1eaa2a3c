//! [`Resource`]: the kinds of scarce thing, each with its name, its limit and what to do without it.

use std::str::FromStr;

use crate::settings::{NO_LIMIT, Setting};
use crate::{Bytes, Count, Error, Result};

macro_rules! resources {
    ($($variant:ident $name:literal $meaning:literal $remedy:literal;)*) => {
        /// A kind of scarce thing.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Resource { $(#[doc = $meaning] $variant,)* }

        impl Resource {
            /// Every resource.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in tables, settings and Python.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(super) fn remedy(self) -> &'static str {
                match self { $(Self::$variant => $remedy,)* }
            }

            pub(crate) fn limit_setting(self) -> &'static Setting {
                match self { $(Self::$variant => {
                    static LIMIT: Setting = Setting::limit(concat!("limit_", $name));
                    &LIMIT
                })* }
            }
        }
    };
}

resources! {
    PoolBytes "pool_bytes" "Host memory in the pool's slabs." "free some pool tensors";
    SmallPageBytes "small_page_bytes" "The part of the pool without huge pages." "make huge pages available";
    PeerBytes "peer_bytes" "Rings and socket buffers of connections." "close some engines";
    LockedBytes "locked_bytes" "Memory pinned for a device." "close some regions";
    DeviceBytes "device_bytes" "Memory on an accelerator." "free some device tensors";
    ExchangeBuffers "exchange_buffers" "Buffers of expert exchanges." "share one scope between layers";
    NicEntries "nic_entries" "Entries in a NIC's page table." "allocate with tensorweir.empty(), which uses huge pages";
    MemoryRegions "memory_regions" "Registrations on a NIC." "close some regions";
    QueuePairs "queue_pairs" "RDMA queue pairs." "close some engines";
    CompletionQueues "completion_queues" "RDMA completion queues." "close some engines";
}

impl Resource {
    /// An amount of this resource, in its unit.
    pub fn format(self, amount: u64) -> String {
        if self.name().ends_with("_bytes") {
            Bytes(amount).to_string()
        } else {
            Count(amount).to_string()
        }
    }

    /// Whether a user's processes count it together, against one limit for each NIC.
    pub fn is_on_nic(self) -> bool {
        matches!(
            self,
            Self::NicEntries | Self::MemoryRegions | Self::QueuePairs | Self::CompletionQueues
        )
    }

    /// The user's.
    pub(crate) fn limit(self) -> Result<Option<u64>> {
        Ok(Some(self.limit_setting().get()?).filter(|&limit| limit != NO_LIMIT))
    }
}

impl FromStr for Resource {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = || Self::ALL.iter().copied();
        all()
            .find(|resource| resource.name() == name)
            .ok_or_else(|| Error::unknown("resource", name, all().map(Self::name)))
    }
}
