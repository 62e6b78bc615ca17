//! What a client sends. These are read here because pgwire's readers panic on a message that is cut short.

use bytes::{Buf, Bytes};

use super::complaint::{Complaint, Step, Stop};

pub enum Request {
    Query(String),
    Parse {
        name: String,
        text: String,
        types: Vec<u32>,
    },
    Bind(Bind),
    Describe(Named),
    /// With the most rows that are wanted, if not all are.
    Execute(String, Option<u64>),
    Close(Named),
    Flush,
    Sync,
    Terminate,
}

pub enum Named {
    Statement(String),
    Portal(String),
}

pub struct Bind {
    pub portal: String,
    pub statement: String,
    pub value_formats: Formats,
    pub values: Vec<Option<Bytes>>,
    pub result_formats: Formats,
}

/// Whether each value is binary. One stands for all, and none means text.
#[derive(Debug, Clone, Default)]
pub struct Formats(Vec<bool>);

impl Formats {
    pub fn is_binary(&self, position: usize) -> bool {
        self.0.get(position).or(self.0.first()).is_some_and(|&is_binary| is_binary)
    }
}

pub fn malformed() -> Stop {
    Stop::Fatal(Complaint::new("08P01", "a message is malformed, or not one of the protocol's"))
}

/// What is left of a message.
pub struct Fields(pub Bytes);

impl Fields {
    pub fn int(&mut self) -> Step<i32> {
        self.0.try_get_i32().map_err(|_| malformed())
    }

    fn short(&mut self) -> Step<u16> {
        self.0.try_get_u16().map_err(|_| malformed())
    }

    fn bytes(&mut self, length: usize) -> Step<Bytes> {
        if length <= self.0.len() { Ok(self.0.split_to(length)) } else { Err(malformed()) }
    }

    pub fn text(&mut self) -> Step<String> {
        let length = memchr::memchr(0, &self.0).ok_or_else(malformed)?;
        Ok(utf8(&self.bytes(length + 1)?[..length])?.to_string())
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Step<T>) -> Step<Vec<T>> {
        (0..self.short()?).map(|_| item(self)).collect()
    }

    fn formats(&mut self) -> Step<Formats> {
        self.list(|this| Ok(this.short()? != 0)).map(Formats)
    }

    fn named(&mut self) -> Step<Named> {
        match self.bytes(1)?[0] {
            b'S' => self.text().map(Named::Statement),
            b'P' => self.text().map(Named::Portal),
            _ => Err(malformed()),
        }
    }
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Complaint> {
    str::from_utf8(bytes).map_err(|_| Complaint::new("22021", "the text is not UTF-8"))
}

impl Request {
    pub fn read(kind: u8, body: Bytes) -> Step<Self> {
        let mut fields = Fields(body);
        Ok(match kind {
            b'Q' => Self::Query(fields.text()?),
            b'P' => Self::Parse {
                name: fields.text()?,
                text: fields.text()?,
                types: fields.list(|fields| Ok(fields.int()? as u32))?,
            },
            b'B' => Self::Bind(Bind {
                portal: fields.text()?,
                statement: fields.text()?,
                value_formats: fields.formats()?,
                values: fields.list(|fields| {
                    usize::try_from(fields.int()?).ok().map(|length| fields.bytes(length)).transpose()
                })?,
                result_formats: fields.formats()?,
            }),
            b'D' => Self::Describe(fields.named()?),
            b'E' => Self::Execute(fields.text()?, u64::try_from(fields.int()?).ok().filter(|&rows| rows > 0)),
            b'C' => Self::Close(fields.named()?),
            b'H' => Self::Flush,
            b'S' => Self::Sync,
            b'X' => Self::Terminate,
            _ => return Err(malformed()),
        })
    }
}
