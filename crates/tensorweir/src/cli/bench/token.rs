//! A server's handle as text that survives being pasted.

use std::io::{self, BufRead, IsTerminal, Read};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;

use crate::cli::output;
use crate::{Error, Handle, Result};

/// Keeps a token from looking like an option, and tells it from a host's name.
const PREFIX: &str = "twb_";
const MAX_INPUT_BYTES: u64 = 64 << 10;

pub(super) fn encode(handle: &Handle) -> String {
    format!("{PREFIX}{}", BASE64.encode(handle.to_bytes()))
}

/// Ignores what comes before the token, and spaces, line breaks and quotes within and after it.
/// No error repeats the text, which is a password.
pub(super) fn decode(text: &str) -> Result<Handle> {
    let (_, token) = text.split_once(PREFIX).ok_or_else(|| {
        Error::invalid(format_args!(
            "--connect needs the token that `tensorweir bench --listen ADDRESS` prints on the \
             other host. It starts with {PREFIX}, and has the address in it"
        ))
    })?;
    let is_noise = |letter: char| letter.is_whitespace() || "\"'`\\}".contains(letter);
    let cut = || Error::invalid("the token was cut or changed on its way; copy all of it again");
    let bytes = BASE64.decode(token.replace(is_noise, "")).map_err(|_| cut())?;
    let is_damage = |error: &Error| error.kind() == crate::ErrorKind::Invalid;
    Handle::from_bytes(&bytes).map_err(|error| if is_damage(&error) { cut() } else { error })
}

/// The token in an argument; or for `-`, on standard input, which need not end after it.
pub(super) fn read(argument: &str) -> Result<Handle> {
    if argument != "-" {
        return decode(argument);
    }
    let is_typed = io::stdin().is_terminal();
    if is_typed {
        output::tell("Paste the server's token, and press Enter:");
    }
    let mut text = String::new();
    for line in io::stdin().lock().take(MAX_INPUT_BYTES).split(b'\n') {
        let line = line.map_err(|cause| Error::system("read the token", cause))?;
        text += &String::from_utf8_lossy(&line);
        if is_typed || decode(&text).is_ok() {
            break;
        }
    }
    decode(&text)
}
