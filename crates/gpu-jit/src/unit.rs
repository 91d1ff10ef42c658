//! A program's text, read and checked.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use gpu_core::{Result, fail};

use crate::environment::{about, absolute};
use crate::program::{Program, Source};

const MAX_TEXT: usize = 256 << 20;
const MAX_NAME: usize = 255;
pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The text that one run of the compilers takes, and that one entry stands for.
#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub name: String,
    pub source: Vec<u8>,
    pub host_source: Option<Vec<u8>>,
    /// The absolute folder and the name of the file that the source was read from.
    pub file: Option<(String, String)>,
    /// It is an operation of an independent batch. Its code may hold other operations too, so its
    /// key must differ from that of a plain program with the same text.
    pub is_independent: bool,
}

impl Unit {
    pub fn of(program: &Program) -> Result<Self> {
        let (source, file) = match &program.source {
            Source::Text(text) => (clean("the source", text)?, None),
            Source::File(path) => {
                let source = clean(&path.display().to_string(), &read(path)?)?;
                let whole = absolute(path)?;
                let (folder, name) = whole.rsplit_once('/').unwrap_or_default();
                // nvcc reads the file again, which a pipe or one of our descriptors does not allow.
                let is_ours = ["/dev", "/dev/fd"].contains(&folder) || folder.starts_with("/proc/");
                let folder = if folder.is_empty() { "/" } else { folder };
                (source, (path.is_file() && !is_ours).then(|| (folder.into(), name.into())))
            }
        };
        let file_name = file.as_ref().map(|(_, name): &(String, String)| name.as_str());
        let name = program.name.as_deref().or(file_name).unwrap_or("program.cu");
        if name.is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) {
            fail!(InvalidInput, "a program's name is 1 to {MAX_NAME} bytes on one line: {name:?}");
        }
        let host_source = program.host_source.as_ref().map(|it| clean("the host source", it));
        Ok(Self {
            name: name.into(),
            source,
            host_source: host_source.transpose()?,
            file,
            is_independent: false,
        })
    }

    /// The name as that of a file, with nothing that a shell or an `#include` would interpret.
    pub fn file_name(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        self.name.trim_start_matches('.').chars().map(plain).take(200).collect::<String>()
            + if self.name.contains(|c| c != '.') { "" } else { "program.cu" }
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT as u64 + 1).read_to_end(&mut text))
        .map_err(about("reading", path))?;
    Ok(text)
}

/// The text with no byte order mark and with LF for CRLF, so that it has one key however it was saved.
pub(crate) fn clean(what: &str, text: &[u8]) -> Result<Vec<u8>> {
    if text.len() > MAX_TEXT {
        fail!(InvalidInput, "{what} passes the limit of {} MiB", MAX_TEXT >> 20);
    }
    if memchr::memchr(0, text).is_some() {
        fail!(InvalidInput, "{what} contains a NUL; if it is UTF-16, save it as UTF-8");
    }
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let (mut cleaned, mut start) = (Vec::with_capacity(text.len()), 0);
    for end in memchr::memchr_iter(b'\r', text) {
        cleaned.extend_from_slice(&text[start..end]);
        cleaned.extend((text.get(end + 1) != Some(&b'\n')).then_some(b'\n'));
        start = end + 1;
    }
    cleaned.extend_from_slice(&text[start..]);
    Ok(cleaned)
}

/// The program's in-memory headers, cleaned, by name.
pub(crate) fn headers(program: &Program) -> Result<Vec<(String, Vec<u8>)>> {
    let check = |(name, contents): (&String, &Vec<u8>)| {
        if name.split('/').any(|part| matches!(part, "" | "." | ".."))
            || name.contains(char::is_control)
        {
            fail!(InvalidInput, "a header's name is a relative path with no `.` or `..`: {name:?}");
        }
        Ok((name.clone(), clean(name, contents)?))
    };
    program.headers.iter().map(check).collect()
}
