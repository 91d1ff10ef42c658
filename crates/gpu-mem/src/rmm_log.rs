//! Reading allocation logs in RMM's CSV format, as [`Logging`](crate::resource::Logging) writes them.
#![forbid(unsafe_code)]

use std::io::Read;

use gpu_core::{Error, ErrorKind, Result, fail};

pub(crate) const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";
/// About 80 million lines.
const MAX_LOG_SIZE: u64 = 4 << 30;
/// How far down the header may be, below a title or other output.
const MAX_LINES_BEFORE_HEADER: usize = 100;
/// The first bytes of each kind of compressed file.
const PACKERS: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "gzip"),
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh", "bzip2"),
    (b"PK\x03\x04", "zip"),
];

/// The event that a line of a log records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// A successful allocation, written `allocate`.
    Allocate,
    /// A free, written `free`.
    Free,
    /// An allocation that failed, written `allocate failure`.
    AllocateFailure,
}

impl Action {
    const ALL: [Self; 3] = [Self::Allocate, Self::Free, Self::AllocateFailure];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Allocate => "allocate",
            Self::Free => "free",
            Self::AllocateFailure => "allocate failure",
        }
    }
}

/// One line of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The number of its line in the file, counted from 1.
    pub line: usize,
    /// What happened.
    pub action: Action,
    /// The block's address, or 0 for a failed allocation.
    pub ptr: u64,
    /// The bytes that were asked for.
    pub size: usize,
    /// The stream's handle, or 0 if the log has no such column.
    pub stream: u64,
}

/// Reads a whole log of up to 4 GiB.
///
/// It takes files as people save them: UTF-8 or UTF-16, any line ends, blank lines, `#` comments,
/// a title above the header, commas, semicolons or tabs, quotes, any letter case, and columns in
/// any order. A free is not matched against an earlier allocation. A last line that is cut short,
/// as a killed process leaves it, is skipped with a warning through `tracing`.
///
/// ```
/// let text = "Thread,Time,Action,Pointer,Size,Stream\n1,09:00:00.000000,allocate,0x7f00,512,0\n";
/// assert_eq!(gpu_mem::rmm_log::read(text.as_bytes())?[0].size, 512);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
///
/// # Errors
/// `InvalidData`, naming the line and the cause.
pub fn read(input: impl Read) -> Result<Vec<Record>> {
    let (records, cut_line) = read_with_cut_line(input)?;
    if let Some(line) = cut_line {
        tracing::warn!(line, "the last line of an allocation log is cut short, and was skipped");
    }
    Ok(records)
}

/// As [`read`], but it gives the number of a last line that is cut short instead of warning.
pub(crate) fn read_with_cut_line(input: impl Read) -> Result<(Vec<Record>, Option<usize>)> {
    let mut bytes = Vec::new();
    if input.take(MAX_LOG_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_LOG_SIZE {
        fail!(InvalidData, "the log is larger than 4 GiB");
    }
    if let Some((_, packer)) = PACKERS.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        fail!(InvalidData, "the log is packed with {packer}; unpack it first");
    }
    let text = decode(bytes);
    let mut lines = (1..).zip(text.lines().flat_map(|line| line.split('\r'))).peekable();
    let Some(columns) =
        (lines.by_ref().take(MAX_LINES_BEFORE_HEADER)).find_map(|(_, line)| Columns::of(line))
    else {
        fail!(
            InvalidData,
            "line 1: no header with the columns Action, Pointer and Size, as in {HEADER}"
        );
    };
    let mut splitter = Splitter::new(columns.delimiter);
    let mut records = Vec::new();
    while let Some((number, line)) = lines.next() {
        let fields = splitter.split(line);
        let is_blank = fields.iter().all(|field| field.is_empty());
        // Logs that were joined repeat their header.
        let is_header =
            fields.get(columns.action).is_some_and(|it| it.eq_ignore_ascii_case("action"));
        // A spreadsheet's `#N/A` in the first column is no comment.
        let is_comment = line.starts_with("# ") || (line.starts_with('#') && fields.len() == 1);
        if !(is_blank || is_header || is_comment) {
            let record = columns.parse(number, &fields);
            let is_unfinished = lines.peek().is_none() && !text.ends_with(['\n', '\r']);
            if record.is_err() && is_unfinished && columns.is_cut_short(&fields) {
                return Ok((records, Some(number)));
            }
            records.push(record.map_err(|error| error.context(format!("line {number}")))?);
        }
    }
    Ok((records, None))
}

fn decode(bytes: Vec<u8>) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()),
    };
    if text.contains('\u{feff}') { text.replace('\u{feff}', "") } else { text }
}

/// Splits one line at a time, so that a stray quote spoils only its own.
struct Splitter {
    reader: csv_core::Reader,
    unquoted: Vec<u8>,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        Self {
            reader: csv_core::ReaderBuilder::new().delimiter(delimiter).build(),
            unquoted: Vec::new(),
        }
    }

    fn split(&mut self, line: &str) -> Vec<&str> {
        self.reader.reset();
        self.unquoted.resize(line.len() + 1, 0);
        let (mut input, mut written, mut ends) = (line.as_bytes(), 0, vec![0]);
        loop {
            let (result, read, wrote) =
                self.reader.read_field(input, &mut self.unquoted[written..]);
            (input, written) = (&input[read..], written + wrote);
            match result {
                csv_core::ReadFieldResult::Field { .. } => ends.push(written),
                csv_core::ReadFieldResult::InputEmpty => {}
                _ => break,
            }
        }
        let field =
            |ends: &[usize]| str::from_utf8(&self.unquoted[ends[0]..ends[1]]).unwrap_or("?");
        ends.windows(2).map(|ends| field(ends).trim().trim_matches('"')).collect()
    }
}

struct Columns {
    delimiter: u8,
    count: usize,
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
}

impl Columns {
    fn of(header: &str) -> Option<Self> {
        b",;\t|".iter().find_map(|&delimiter| {
            let mut splitter = Splitter::new(delimiter);
            let names = splitter.split(header);
            let find = |name: &str| names.iter().position(|it| it.eq_ignore_ascii_case(name));
            let (action, pointer, size) = (find("action")?, find("pointer")?, find("size")?);
            let count = names.iter().rposition(|name| !name.is_empty())? + 1;
            Some(Self { delimiter, count, action, pointer, size, stream: find("stream") })
        })
    }

    fn is_cut_short(&self, fields: &[&str]) -> bool {
        fields.len() < self.count || matches!(fields.last(), Some(&("" | "0x" | "0X")))
    }

    fn parse(&self, line: usize, fields: &[&str]) -> Result<Record> {
        let needed = self.action.max(self.pointer).max(self.size).max(self.stream.unwrap_or(0));
        if fields.len() <= needed || fields.iter().skip(self.count).any(|field| !field.is_empty()) {
            fail!(InvalidData, "{} fields, and the header has {}", fields.len(), self.count);
        }
        let wrong = |column: usize, name: &str, wanted: &str| {
            let value: String = fields[column].chars().take(40).collect();
            Error::new(ErrorKind::InvalidData, format!("the {name} {value:?} is not {wanted}"))
        };
        let hex = |column: usize, name: &str| {
            parse_hex(fields[column]).ok_or_else(|| wrong(column, name, "a hexadecimal number"))
        };
        Ok(Record {
            line,
            action: (Action::ALL.into_iter())
                .find(|action| fields[self.action].eq_ignore_ascii_case(action.name()))
                .ok_or_else(|| {
                    wrong(self.action, "action", "allocate, free or allocate failure")
                })?,
            ptr: hex(self.pointer, "pointer")?,
            size: (fields[self.size].strip_suffix(".0").unwrap_or(fields[self.size]).parse())
                .map_err(|_| wrong(self.size, "size", "a whole number of bytes in plain digits"))?,
            stream: self.stream.map_or(Ok(0), |column| hex(column, "stream"))?,
        })
    }
}

fn parse_hex(text: &str) -> Option<u64> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Some(0);
    }
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "Thread,Time,Action,Pointer,Size,Stream\n\
        7,10:00:00.000001,allocate,0x7f00a0,1024,0x55\n\
        7,10:00:00.000002,allocate failure,(nil),99,0\n\
        7,10:00:00.000003,free,0x7f00a0,1024,0x55\n";

    fn contents(bytes: impl AsRef<[u8]>) -> Vec<(Action, u64, usize, u64)> {
        let records = read(bytes.as_ref()).unwrap();
        records.iter().map(|it| (it.action, it.ptr, it.size, it.stream)).collect()
    }

    #[test]
    fn saved_forms_read_as_the_clean_one() {
        let expected = [
            (Action::Allocate, 0x7f00a0, 1024, 0x55),
            (Action::AllocateFailure, 0, 99, 0),
            (Action::Free, 0x7f00a0, 1024, 0x55),
        ];
        let quoted = CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\"")));
        let forms = [
            CLEAN.to_owned(),
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\r"),
            CLEAN.replace('\n', ",\n\n,,,\n"),
            CLEAN.replace(',', ";").replace('.', ","),
            CLEAN.replace(',', "\t"),
            CLEAN.replace(',', " , "),
            CLEAN.replace("\n7,", "\n#N/A,").replace("1024", "1024.0"),
            CLEAN.to_uppercase(),
            CLEAN.trim_end().to_owned(),
            format!("\u{feff}{CLEAN}"),
            format!("Run \"3\nsep=,\n{CLEAN}# the end\n{HEADER}\n"),
            quoted.collect(),
        ];
        for form in forms {
            assert_eq!(contents(&form), expected, "{form:?}");
        }
        let utf16 = format!("\u{feff}{CLEAN}");
        assert_eq!(
            contents(Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes))),
            expected
        );
    }

    #[test]
    fn a_wrong_line_is_named_with_its_cause() {
        for (from, to, cause) in [
            ("free", "release", "line 4: the action \"release\""),
            ("99", "1.5E+09", "line 3: the size \"1.5E+09\""),
            ("99", "-99", "line 3: the size \"-99\""),
            ("99", "1,099", "line 3: 7 fields"),
            ("(nil)", "null", "line 3: the pointer \"null\""),
            (",99,0", "", "line 3: 4 fields"),
            ("Size", "Bytes", "no header"),
        ] {
            let error = read(CLEAN.replace(from, to).as_bytes()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn a_log_that_is_cut_anywhere_gives_its_whole_lines() {
        for len in HEADER.len()..CLEAN.len() {
            let text = &CLEAN[..len];
            let (records, cut_line) = read_with_cut_line(text.as_bytes()).unwrap();
            let begun = text.lines().count();
            assert_eq!(records.len() + 1 + usize::from(cut_line.is_some()), begun, "{text:?}");
            assert!(cut_line.is_none_or(|line| line == begun && !text.ends_with('\n')));
        }
        // A last line that is whole and wrong is still an error.
        assert!(read(CLEAN.trim_end().replace("free", "release").as_bytes()).is_err());
    }

    #[test]
    fn a_packed_log_is_named_as_that() {
        let error = read(&b"\x1f\x8b\x08\0"[..]).unwrap_err();
        assert!(error.to_string().contains("packed with gzip"), "{error}");
    }
}
