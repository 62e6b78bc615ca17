//! Writing a file of any size, which appears only when it is whole.

use std::fs::File;
use std::io::{self, Write};

use tempfile::{NamedTempFile, TempPath};

use super::{Location, local};
use crate::error::{Error, Result};

/// A file being written. Its bytes gather in a hidden local file, which goes if this is dropped.
#[derive(Debug)]
pub struct NewFile {
    target: Location,
    path: TempPath,
    open: Option<File>,
    size: u64,
}

impl Location {
    pub fn new_file(&self) -> Result<NewFile> {
        self.check()?;
        let spool = self.local().map_or_else(NamedTempFile::new, local::beside);
        let (open, path) = spool.map_err(|error| self.cannot("write", error))?.into_parts();
        Ok(NewFile { target: self.clone(), path, open: Some(open), size: 0 })
    }

    /// Opens a local file for reading and writing, making it and its folders durably where they are missing.
    pub fn open_in_place(&self) -> Result<File> {
        let open = |path: &_| {
            let mut options = File::options();
            options.read(true).write(true).create(true).truncate(false);
            let file = local::in_folder(path, &mut || options.open(path))?;
            local::sync_name(path)?;
            Ok(file)
        };
        self.either("write", open, |_| Err(Error::internal("an object cannot be changed in place")))
    }
}

impl NewFile {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Gives up the file descriptor until the next write.
    pub fn rest(&mut self) {
        self.open = None;
    }

    /// Puts the file in its place, replacing any that is there. It may be called again after a failure.
    pub fn finish(&mut self) -> Result<()> {
        self.rest();
        let local = |path: &_| {
            if let Some(file) = local::found(File::options().write(true).open(&self.path))? {
                file.sync_all()?;
                std::fs::rename(&self.path, path)?;
            }
            std::fs::metadata(path)?;
            Ok(local::sync_name(path)?)
        };
        self.target.either("write", local, |remote| remote.upload(File::open(&self.path)?))
    }
}

impl Write for NewFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let open = self.open.take().map_or_else(|| File::options().append(true).open(&self.path), Ok);
        let written = open.and_then(|file| self.open.insert(file).write(bytes));
        let written = written.map_err(|error| io::Error::new(error.kind(), self.target.cannot("write", error)))?;
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
