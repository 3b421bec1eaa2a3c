//! A slab: one file of pool memory, committed whole and on one page size.
//!
//! A slab goes back to the system only whole, since a device that has it pinned would go on using
//! the old pages of a hole. Its attachments are dropped first, and its id is never used again.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::MemfdFlags;

use crate::mapping::{Mapping, SharedFile};
use crate::{Bytes, Error, Lock, Result, pages, system, warn_once};

/// Memory that the pool divides among tensors, and that a peer can map.
#[derive(Debug)]
pub struct Slab {
    // Fields drop in this order, and the file must be forgotten by `fork` before it is unmapped.
    tag: Tag,
    file: SharedFile,
    mapping: Mapping,
    page_bytes: usize,
}

impl Slab {
    /// A slab of zeros. With `huge`, `len_bytes` must be whole huge pages.
    pub(crate) fn new(len_bytes: usize, huge: bool) -> Result<Self> {
        let size = Bytes(len_bytes as u64);
        let failed = |cause| Error::system(format_args!("add {size} to the pool"), cause);
        if huge {
            let size_flag = pages::huge_bytes().ilog2() << libc::MFD_HUGE_SHIFT;
            let flags = MemfdFlags::HUGETLB | MemfdFlags::from_bits_retain(size_flag);
            if let Ok(reserved) = Self::map(len_bytes, flags)
                && pages::populate(&reserved.mapping).is_ok()
            {
                return Ok(Self { page_bytes: pages::huge_bytes(), ..reserved });
            }
        }
        system::check_available(len_bytes, format_args!("add {size} to pool_bytes"))?;
        let slab = Self::map(len_bytes, MemfdFlags::empty()).map_err(failed)?;
        if !huge {
            pages::keep_small(&slab.mapping);
        } else if let Err(cause) = pages::make_huge(&slab.mapping) {
            warn_once!(
                "{size} of pool memory is on small pages, not huge pages: {cause}. Copies are slower \
                 and a NIC needs more translation entries. Reserve huge pages with \
                 vm.nr_hugepages, or accept small pages with TENSORWEIR_HUGE_PAGES=0"
            );
        } else {
            return Ok(Self { page_bytes: pages::huge_bytes(), ..slab });
        }
        pages::populate(&slab.mapping).map_err(failed)?;
        Ok(slab)
    }

    #[allow(unsafe_code)]
    fn map(len_bytes: usize, flags: MemfdFlags) -> io::Result<Self> {
        let file = SharedFile::with_flags("tensorweir-slab", len_bytes, flags)?;
        let mapping = Mapping::new(file.as_fd())?;
        let addresses = mapping.address()..mapping.address() + len_bytes;
        // SAFETY: the file is mapped there, and the slab drops it before the mapping.
        unsafe { file.0.remap_in_child(addresses, flags.contains(MemfdFlags::HUGETLB)) };
        Ok(Self { tag: Tag::default(), file, mapping, page_bytes: pages::base_bytes() })
    }

    /// Its id, and what is dropped before its memory goes back to the system.
    pub fn tag(&self) -> &Tag {
        &self.tag
    }

    pub(crate) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// The page size of the whole slab; a slab of mixed pages counts as small.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// Where it starts in this process.
    pub fn address(&self) -> usize {
        self.mapping.address()
    }

    /// Its length.
    pub fn len_bytes(&self) -> usize {
        self.mapping.len_bytes()
    }
}

/// The id of memory that peers map, and the values that are dropped when it goes.
#[derive(Debug)]
pub struct Tag {
    id: u64,
    attachments: Lock<HashMap<u64, Box<dyn Any + Send>>>,
}

impl Default for Tag {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), attachments: Lock::default() }
    }
}

impl Tag {
    /// Unique among all tags that this process ever makes.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Ties a value to the memory.
    pub fn attach(&self, key: u64, value: Box<dyn Any + Send>) {
        let _replaced = self.attachments.lock().insert(key, value);
    }

    /// A copy of an attachment, if there is one of this type.
    pub fn attached<T: Any + Clone>(&self, key: u64) -> Option<T> {
        self.attachments.lock().get(&key)?.downcast_ref().cloned()
    }

    /// Takes an attachment off again.
    pub fn detach(&self, key: u64) -> Option<Box<dyn Any + Send>> {
        self.attachments.lock().remove(&key)
    }
}

impl AsFd for Slab {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
