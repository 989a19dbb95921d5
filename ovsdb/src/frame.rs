//! Cuts a byte stream into JSON-RPC messages, looking at each byte once.

#[cfg(test)]
mod tests;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use smol_str::SmolStr;

use crate::{Error, Options};

const MIN_READ: usize = 16 * 1024;
const MAX_READ: usize = 256 * 1024;
/// The most members in a message. JSON-RPC 1.0 has three; the rest is room for extensions.
const MAX_MEMBERS: usize = 16;

/// The members of one message, as JSON that has not been parsed. A `null` counts as absent.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Message {
    pub id: Option<Bytes>,
    pub method: Option<Bytes>,
    pub params: Option<Bytes>,
    pub result: Option<Bytes>,
    pub error: Option<Bytes>,
}

pub(crate) struct Framer {
    /// The unread bytes, starting with the message that is being scanned.
    buffer: BytesMut,
    scanned: usize,
    depth: usize,
    in_string: bool,
    /// The places of the outermost object's braces, colons and commas, so that a message can be
    /// routed without a second pass.
    punctuation: Vec<usize>,
    max_bytes: usize,
    max_nesting: usize,
}

impl Framer {
    pub fn new(options: &Options) -> Self {
        Self {
            buffer: BytesMut::new(),
            scanned: 0,
            depth: 0,
            in_string: false,
            punctuation: Vec::new(),
            max_bytes: options.max_message_bytes,
            max_nesting: options.max_nesting,
        }
    }

    /// Where to put the next bytes of the stream.
    pub fn space(&mut self) -> impl BufMut {
        if self.buffer.capacity() - self.buffer.len() < MIN_READ {
            self.buffer.reserve(4 * MIN_READ);
        }
        (&mut self.buffer).limit(MAX_READ)
    }

    /// The next message, if all of it has arrived.
    pub fn next_message(&mut self) -> Result<Option<Message>, Error> {
        if self.depth == 0 && !self.find_start()? {
            return Ok(None);
        }
        let complete = self.scan()?;
        if self.scanned > self.max_bytes {
            return Err(exceeded("bytes in one message", self.max_bytes));
        }
        if !complete {
            return Ok(None);
        }
        let json = self.buffer.split_to(self.scanned).freeze();
        if json.len() > MAX_READ {
            // Otherwise the buffer would keep a snapshot's memory after its reader is done.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        let message = members(&json, &self.punctuation);
        self.scanned = 0;
        self.punctuation.clear();
        message.map(Some)
    }

    fn find_start(&mut self) -> Result<bool, Error> {
        let blank = self.buffer.len() - self.buffer.trim_ascii_start().len();
        self.buffer.advance(blank);
        match self.buffer.first() {
            None => Ok(false),
            Some(b'{') => Ok(true),
            Some(byte) => Err(Error::Protocol(format!(
                "a message starts with byte {byte:#04x}; check the endpoint's port and scheme"
            ))),
        }
    }

    /// Returns whether the message's end was reached.
    fn scan(&mut self) -> Result<bool, Error> {
        let bytes = &self.buffer[..];
        let (mut at, mut depth, mut in_string) = (self.scanned, self.depth, self.in_string);
        // After a backslash at the end of the buffer, `at` is one past it.
        while let Some(rest @ [byte, ..]) = bytes.get(at..) {
            if in_string {
                match memchr::memchr2(b'"', b'\\', rest) {
                    Some(skip) if rest[skip] == b'\\' => at += skip + 2,
                    Some(skip) => (at, in_string) = (at + skip + 1, false),
                    None => at = bytes.len(),
                }
                continue;
            }
            let outermost = match byte {
                b'"' => {
                    in_string = true;
                    false
                }
                b'{' | b'[' if depth == self.max_nesting => {
                    return Err(exceeded("levels of nesting", self.max_nesting));
                }
                b'{' | b'[' => {
                    depth += 1;
                    depth == 1
                }
                b'}' | b']' => {
                    depth -= 1;
                    depth == 0
                }
                b':' | b',' => depth == 1,
                _ => false,
            };
            at += 1;
            if outermost {
                if self.punctuation.len() > 2 * MAX_MEMBERS {
                    return Err(exceeded("members in one message", MAX_MEMBERS));
                }
                self.punctuation.push(at - 1);
                if depth == 0 {
                    break;
                }
            }
        }
        (self.scanned, self.depth, self.in_string) = (at, depth, in_string);
        Ok(depth == 0)
    }
}

fn exceeded(what: &'static str, limit: usize) -> Error {
    Error::Limit { what, limit }
}

fn members(json: &Bytes, punctuation: &[usize]) -> Result<Message, Error> {
    let malformed = || Error::Protocol("a message is not a JSON-RPC object".into());
    if punctuation.len().is_multiple_of(2) || !json.ends_with(b"}") {
        return Err(malformed());
    }
    let mut message = Message::default();
    for &[before, colon, after] in punctuation.array_windows().step_by(2) {
        if json[colon] != b':' || json[after] == b':' {
            return Err(malformed());
        }
        let name: SmolStr = serde_json::from_slice(&json[before + 1..colon])
            .map_err(Error::decoding("a message"))?;
        let member = match name.as_str() {
            "id" => &mut message.id,
            "method" => &mut message.method,
            "params" => &mut message.params,
            "result" => &mut message.result,
            "error" => &mut message.error,
            _ => continue,
        };
        *member = match json[colon + 1..after].trim_ascii() {
            b"" => return Err(malformed()),
            b"null" => None,
            value => Some(json.slice_ref(value)),
        };
    }
    Ok(message)
}
