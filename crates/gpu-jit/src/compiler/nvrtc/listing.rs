//! The front end's listing of what it read.
//!
//! A line's first letter is its kind. `L 1 "path" 1` enters a file, and `L 7 "path" 2` returns to
//! one. `N` is a line of source, `S` one that a condition skipped, and `C` an error that ends all.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use memchr::memmem::Finder;

use crate::digest::Digest;

pub(super) struct Listing {
    /// The paths of the headers that were read, apart from NVRTC's built-in ones.
    pub headers: Vec<String>,
    /// Stands for which lines were skipped, and so for how each condition came out.
    pub branches: Digest,
    /// Whether `__BASE_FILE__` is mentioned.
    pub names_main_file: bool,
}

impl Listing {
    /// `None` if it is cut short or of an unknown form.
    pub fn read(path: &Path) -> Option<Self> {
        Self::parse(BufReader::with_capacity(1 << 16, File::open(path).ok()?))
    }

    fn parse(mut listing: impl BufRead) -> Option<Self> {
        let (mut headers, mut last, mut is_whole) = (Vec::new(), String::new(), false);
        let (mut line, mut kinds) = (Vec::new(), Vec::new());
        let (main_file, mut names_main_file) = (Finder::new("__BASE_FILE__"), false);
        while listing.read_until(b'\n', &mut line).ok()? > 0 {
            match line.strip_suffix(b"\n").unwrap_or(&line) {
                [b'L', b' ', marker @ ..] => {
                    let marker = str::from_utf8(marker).ok()?;
                    if let Some(path) = marker.split_once('"')?.1.strip_suffix("\" 1") {
                        last = path.into();
                        if !path.starts_with("__nv_") {
                            headers.push(Some(last.clone()).filter(|it| it.starts_with('/'))?);
                        }
                    }
                    // NVRTC ends every program with this built-in header.
                    is_whole = last == "__nv_name_map" && marker.ends_with("\" 2");
                }
                [b'C', b' ', ..] => is_whole = true,
                [kind @ (b'N' | b'S'), source @ ..] => {
                    kinds.push(*kind);
                    names_main_file |= main_file.find(source).is_some();
                }
                _ => {}
            }
            line.clear();
        }
        is_whole.then(|| Self { headers, branches: Digest::of(&kinds), names_main_file })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "L 1 \"/p.cu\"\nL 1 \"__nv_builtin.h\" 1\nL 1 \"/p.cu\" 2\nN#include <a>\n\
        L 1 \"/a \"b\".h\" 1\nNL 1 \"/c\" 1\nL 2 \"/p.cu\" 2\nL 1 \"__nv_name_map\" 1\nN\nL 5 \"/p.cu\" 2";

    fn headers_in(listing: &str) -> Option<Vec<String>> {
        Listing::parse(listing.as_bytes()).map(|it| it.headers)
    }

    #[test]
    fn only_a_whole_listing_is_believed() {
        assert_eq!(headers_in(LISTING).unwrap(), ["/a \"b\".h"]);
        assert!((0..LISTING.len()).all(|len| headers_in(&LISTING[..len]).is_none()));
        for (from, to) in
            [("L ", "F "), ("\"/a", "\"a"), ("name_map", "other"), ("L 2 \"/p.cu\"", "L 2")]
        {
            assert_eq!(headers_in(&LISTING.replace(from, to)), None, "{to}");
        }
    }
}
