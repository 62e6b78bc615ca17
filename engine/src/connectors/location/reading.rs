//! Reading parts of a file, wherever it is.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use super::{Entry, Location};
use crate::error::{Error, Result};

/// A file open for reading, up to the size that it had then. Clones read independently.
#[derive(Debug, Clone)]
pub struct OpenFile {
    location: Location,
    size: u64,
    local: Option<Arc<File>>,
    tag: Option<String>,
}

impl Location {
    pub fn open(&self) -> Result<OpenFile> {
        self.stat()?.ok_or_else(|| self.cannot("read", Error::io("there is no such file")))?.open()
    }
}

impl Entry {
    /// Opens the file at its listed size, which costs no request.
    pub fn open(&self) -> Result<OpenFile> {
        self.location.check()?;
        let local = self.location.local().map(File::open).transpose();
        let local = local.map_err(|error| self.location.cannot("read", error))?.map(Arc::new);
        if let (Some(fence), Some(path), Some(file)) = (&self.location.1, self.location.local(), &local) {
            fence.check_opened(path, file)?;
        }
        // What is open needs no more checks.
        Ok(OpenFile {
            location: Location(self.location.0.clone(), None),
            size: self.size,
            local,
            tag: self.tag.clone(),
        })
    }
}

/// Adds `length` bytes to `buffer`, without first filling their room with zeros.
#[cfg(unix)]
fn append_from(file: &File, mut offset: u64, length: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.reserve_exact(length);
    let (descriptor, end) = (std::os::fd::AsRawFd::as_raw_fd(file), buffer.len() + length);
    while buffer.len() < end {
        let wanted = (end - buffer.len()).min(1 << 30);
        let room = &mut buffer.spare_capacity_mut()[..wanted];
        let at = offset.try_into().map_err(io::Error::other)?;
        // SAFETY: the call writes to `room` and nowhere else.
        match usize::try_from(unsafe { libc::pread(descriptor, room.as_mut_ptr().cast(), room.len(), at) }) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(read) => {
                // SAFETY: it has written that many bytes.
                unsafe { buffer.set_len(buffer.len() + read) };
                offset += read as u64;
            }
            Err(_) => match io::Error::last_os_error() {
                error if error.kind() == io::ErrorKind::Interrupted => {}
                error => return Err(error),
            },
        }
    }
    Ok(())
}

#[cfg(windows)]
fn append_from(file: &File, offset: u64, length: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
    let start = buffer.len();
    buffer.resize(start + length, 0);
    let read = std::os::windows::fs::FileExt::seek_read(file, &mut buffer[start..], offset)?;
    if read == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn too_short(range: &Range<u64>) -> Error {
    Error::io(format!("it ends before byte {}", range.end))
}

impl OpenFile {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    /// Exactly these bytes, in one request.
    pub fn read_range(&self, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        } else if range.end > self.size {
            return Err(self.location.cannot("read", too_short(&range)));
        }
        let local = |_: &_| {
            let mut buffer = Vec::new();
            self.append_local(&range, &mut buffer).map(|()| buffer.into())
        };
        self.location.either("read", local, |remote| remote.read_range(range.clone(), self.tag.as_deref()))
    }

    /// As [`read_range`](Self::read_range), onto the end of `buffer`.
    pub fn append_range(&self, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        if self.is_local() && range.end <= self.size {
            return self.append_local(&range, buffer).map_err(|error| self.location.cannot("read", error));
        }
        self.read_range(range).map(|bytes| buffer.extend_from_slice(&bytes))
    }

    fn append_local(&self, range: &Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        let length = range.end.saturating_sub(range.start) as usize;
        match self.local.iter().try_for_each(|file| append_from(file, range.start, length, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(too_short(range)),
            other => Ok(other?),
        }
    }

    /// The bytes from `offset` on.
    pub fn reader(&self, offset: u64) -> Sequential {
        let request = if self.local.is_some() { 4 << 10 } else { 1 << 20 };
        Sequential { file: self.clone(), offset, buffer: Bytes::new(), request }
    }

    /// The same contents on this machine: the file itself, or a temporary copy. `inspect` sees them all, in order.
    pub fn fetch(&self, mut inspect: impl FnMut(&[u8])) -> Result<File> {
        let mut fetched = || {
            let mut file = self.local.as_ref().map_or_else(tempfile::tempfile, |file| file.try_clone())?;
            let mut reader = self.reader(0);
            while !reader.fill_buf()?.is_empty() {
                let part = std::mem::take(&mut reader.buffer);
                inspect(&part);
                if self.local.is_none() {
                    io::Write::write_all(&mut file, &part)?;
                }
            }
            io::Result::Ok(file)
        };
        fetched().map_err(|error| error.downcast().unwrap_or_else(|error| self.location.cannot("fetch", error)))
    }
}

/// Reads a file in order, in requests that grow as it goes on.
#[derive(Debug)]
pub struct Sequential {
    file: OpenFile,
    offset: u64,
    buffer: Bytes,
    request: u64,
}

impl BufRead for Sequential {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.is_empty() {
            let end = self.file.size.min(self.offset.saturating_add(self.request));
            self.buffer = self.file.read_range(self.offset..end).map_err(io::Error::other)?;
            self.offset += self.buffer.len() as u64;
            self.request = (2 * self.request).min(if self.file.local.is_some() { 256 << 10 } else { 8 << 20 });
        }
        Ok(&self.buffer)
    }

    fn consume(&mut self, amount: usize) {
        self.buffer.advance(amount);
    }
}

impl Read for Sequential {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(into)?;
        self.consume(read);
        Ok(read)
    }
}

impl Length for OpenFile {
    fn len(&self) -> u64 {
        self.size
    }
}

/// Parquet's reader asks page by page, so on an object store fetch whole column chunks with `read_range` instead.
impl ChunkReader for OpenFile {
    type T = Sequential;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Sequential> {
        Ok(self.reader(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let range = start..start.saturating_add(length as u64);
        self.read_range(range).map_err(|error| ParquetError::External(Box::new(error)))
    }
}
