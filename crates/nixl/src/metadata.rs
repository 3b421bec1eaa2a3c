//! What an agent tells its peers. It holds handles, so it is as secret as a password.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tensorweir_transfer::Handle;

use crate::envelope::Envelope;
use crate::table::Entry;
use crate::{Desc, Kind, MAX_NAME_BYTES, MAX_REGISTRATIONS, Result};

pub(crate) const METADATA: Envelope =
    Envelope { label: b"TWNXMD01", what: "the agent's metadata", most_bytes: 64 << 20 };

/// A range's handle has a few hundred bytes, and some more for each address of its host.
const HANDLE_BYTES: std::ops::RangeInclusive<usize> = 64..=64 << 10;

/// Tells an agent from another of the same name.
pub(crate) type Instance = [u8; 16];

/// A list that is refused as soon as it is too long, since its items are larger than their bytes.
fn bounded<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct Items<T>(Vec<T>);
    impl<'de, T: Deserialize<'de>> serde::de::Visitor<'de> for Items<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "at most {MAX_REGISTRATIONS} registrations")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(
            mut self,
            mut items: A,
        ) -> Result<Vec<T>, A::Error> {
            while let Some(item) = items.next_element()? {
                if self.0.len() == MAX_REGISTRATIONS {
                    return Err(serde::de::Error::invalid_length(self.0.len() + 1, &self));
                }
                self.0.push(item);
            }
            Ok(self.0)
        }
    }
    from.deserialize_seq(Items(Vec::new()))
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) name: String,
    pub(crate) instance: Instance,
    /// A handle that reaches no bytes, to connect and notify through.
    pub(crate) door: Option<ByteBuf>,
    pub(crate) clock: u64,
    /// The serials of all its registrations, so that even partial metadata retires stale ones.
    #[serde(deserialize_with = "bounded")]
    pub(crate) live: Vec<u64>,
    #[serde(deserialize_with = "bounded")]
    pub(crate) ranges: Vec<(Kind, Desc, u64, ByteBuf)>,
}

impl Metadata {
    pub(crate) fn range(entry: &Entry) -> (Kind, Desc, u64, ByteBuf) {
        (entry.kind, entry.desc, entry.serial, entry.handle.to_bytes().into())
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let metadata: Self = METADATA.open(bytes)?;
        let is_named = (1..=MAX_NAME_BYTES).contains(&metadata.name.len());
        is_named.then_some(metadata).ok_or_else(|| METADATA.refuse("its name is empty or too long"))
    }

    pub(crate) fn door(&self) -> Result<Option<Handle>> {
        self.door.as_ref().map(|bytes| handle(bytes, 0)).transpose()
    }

    pub(crate) fn entries(&self) -> Result<Vec<Entry>> {
        let entry = |&(kind, desc, serial, ref bytes): &(_, Desc, _, ByteBuf)| {
            Ok(Entry { kind, desc, serial, handle: handle(bytes, desc[1])?, region: None })
        };
        self.ranges.iter().map(entry).collect()
    }
}

fn handle(bytes: &[u8], len_bytes: u64) -> Result<Handle> {
    let disagree = || METADATA.refuse("its parts disagree");
    let bytes = HANDLE_BYTES.contains(&bytes.len()).then_some(bytes).ok_or_else(disagree)?;
    let handle = Handle::from_bytes(bytes).map_err(|cause| METADATA.refuse(cause))?;
    (handle.len() == 1 && handle.len_bytes() == len_bytes).then_some(handle).ok_or_else(disagree)
}
