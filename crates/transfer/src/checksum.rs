//! The checksum that ends whatever programs carry by their own means, such as a handle.

/// Its length.
pub const BYTES: usize = 8;

/// Why bytes that [`strip`] refuses are no good.
pub const WRONG: &str = "its checksum is wrong, so it was cut or changed on its way";

/// The bytes, and then their checksum.
pub fn append(mut bytes: Vec<u8>) -> Vec<u8> {
    let checksum = blake3::hash(&bytes);
    bytes.extend(&checksum.as_bytes()[..BYTES]);
    bytes
}

/// The bytes without their checksum, if that is right.
pub fn strip(bytes: &[u8]) -> Option<&[u8]> {
    let (checked, checksum) = bytes.split_last_chunk::<BYTES>()?;
    blake3::hash(checked).as_bytes().starts_with(checksum).then_some(checked)
}
