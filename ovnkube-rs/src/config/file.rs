//! The syntax of `ovn_k8s.conf`: Go's gcfg dialect of INI, made safe for Windows paths.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_MIB: u64 = 1;

/// One `key = value`. The section and the key are in lower case.
pub(super) struct Entry {
    pub section: String,
    pub key: String,
    pub value: String,
    pub line: usize,
    /// The key has no `=` and no value, which means true.
    pub is_bare: bool,
}

/// A syntax error. It never quotes the line, which may hold a token.
#[derive(Debug)]
pub(super) struct SyntaxError {
    pub line: usize,
    pub problem: &'static str,
}

/// Reads a settings or credentials file: UTF-8, or UTF-16 with its byte order mark.
pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let limit = MAX_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let problem = format!("it is larger than the limit of {MAX_MIB} MiB");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub(super) fn parse(text: &str) -> Result<Vec<Entry>, SyntaxError> {
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(str::trim).zip(1..);
    let mut section = None;
    let mut entries = Vec::new();
    while let Some((text, line)) = lines.next() {
        let error = |problem| SyntaxError { line, problem };
        let code = without_comment(text);
        if code.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            return Err(error(NOT_TEXT));
        } else if code.is_empty() {
            continue;
        } else if let Some(header) = code.strip_prefix('[') {
            let name = header.strip_suffix(']');
            let name = name.ok_or(error("expected [section] on a line of its own"))?;
            section = Some(name.trim().to_lowercase());
            continue;
        }
        let (key, mut rest) = match code.split_once('=') {
            Some((key, _)) => (key.trim(), &text[key.len() + 1..]),
            None => (code, "true"),
        };
        let in_a_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !key.starts_with(|c: char| c.is_ascii_alphabetic()) || !key.chars().all(in_a_name) {
            return Err(error("expected key = value, [section] or a comment"));
        }
        let mut raw = String::new();
        while let Some(start) = continued(rest) {
            raw.push_str(start);
            rest = lines.next().map_or("", |(text, _)| text);
        }
        raw.push_str(rest);
        let section = section.clone();
        entries.push(Entry {
            section: section.ok_or(error("a key must come after a [section] line"))?,
            key: key.to_ascii_lowercase().replace('_', "-"),
            value: unquote(raw.trim()).map_err(error)?,
            line,
            is_bare: !code.contains('='),
        });
    }
    Ok(entries)
}

const NOT_TEXT: &str = "unknown encoding; save the file as UTF-8";

fn without_comment(text: &str) -> &str {
    text.split(['#', ';']).next().unwrap_or_default().trim_end()
}

/// A trailing backslash continues the line only after a comma or a space, because `C:\k\` is a
/// directory.
fn continued(text: &str) -> Option<&str> {
    let start = text.strip_suffix('\\')?;
    (start.ends_with([',', ' ']) && !start.contains(['#', ';'])).then_some(start)
}

fn unquote(raw: &str) -> Result<String, &'static str> {
    let value = match raw.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let quoted = &raw[1..];
            let literal = || {
                let (value, rest) = quoted.split_once(quote)?;
                Some((value.to_owned(), rest))
            };
            let closed = unescape(quoted, quote).or_else(literal);
            let (value, rest) = closed.ok_or("the closing quote is missing")?;
            if !without_comment(rest).is_empty() {
                return Err("text follows the closing quote; quote the whole value");
            }
            value
        }
        Some('“' | '”' | '„' | '‘' | '’') => return Err("use straight quotes"),
        _ => without_comment(raw).to_owned(),
    };
    if value.contains(char::REPLACEMENT_CHARACTER) {
        return Err(NOT_TEXT);
    }
    Ok(value)
}

/// The value up to the closing quote, and what follows. `None` if a backslash escapes neither a
/// backslash nor the quote: then it is a Windows path, written as it is typed.
fn unescape(quoted: &str, quote: char) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut chars = quoted.chars();
    loop {
        match chars.next()? {
            '\\' => value.push(chars.next().filter(|&c| c == '\\' || c == quote)?),
            c if c == quote => return Some((value, chars.as_str())),
            c => value.push(c),
        }
    }
}
