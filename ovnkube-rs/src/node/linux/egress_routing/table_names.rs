//! The names of routing tables, from the files that `ip` reads.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// An agent in a container sees the host's files as those of process 1.
const ROOTS: [&str; 2] = ["/", "/proc/1/root"];
/// A name in a later folder wins.
const FOLDERS: [&str; 3] = ["usr/lib/iproute2", "usr/share/iproute2", "etc/iproute2"];

pub(super) struct TableNames(HashMap<String, u32>);

impl TableNames {
    /// A file that cannot be read gives no names. Blocks while it reads.
    pub fn read() -> Self {
        let mut files = Vec::new();
        let folders = ROOTS.map(|root| FOLDERS.map(|folder| Path::new(root).join(folder)));
        for folder in folders.as_flattened() {
            files.push(folder.join("rt_tables"));
            let entries = fs::read_dir(folder.join("rt_tables.d"))
                .into_iter()
                .flatten();
            let mut more = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
            more.retain(|path| path.extension().is_some_and(|it| it == "conf"));
            more.sort();
            files.append(&mut more);
        }
        let texts = files
            .iter()
            .filter_map(|path| fs::read_to_string(path).ok());
        Self::parse(&Vec::from_iter(texts).join("\n"))
    }

    /// Each line has a number and a name, and may end in a comment.
    pub fn parse(text: &str) -> Self {
        let lines = ["253 default", "254 main", "255 local"]
            .into_iter()
            .chain(text.lines());
        let entries = lines.filter_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            let number = parse_number(words.next()?)?;
            Some((words.next()?.to_owned(), number))
        });
        Self(entries.collect())
    }

    /// The table that `text` names or numbers, or why there is none.
    pub fn number(&self, text: &str) -> Result<u32, String> {
        let shown = String::from_iter(text.chars().take(64));
        match self.0.get(text).copied().or_else(|| parse_number(text)) {
            Some(0 | 255) => Err(format!(
                "the routing table {shown:?} is reserved; choose another"
            )),
            Some(number) => Ok(number),
            None => Err(format!(
                "it has no routing table named {shown:?}; add the name to /etc/iproute2/rt_tables there, or give a number"
            )),
        }
    }
}

fn parse_number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
