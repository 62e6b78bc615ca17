//! The one resolver through which every path opens, and blocking access to what it names.

#[cfg(test)]
pub mod faulty;
mod local;
mod reading;
mod remote;
mod sandbox;
#[cfg(test)]
mod tests;
mod variables;
mod writing;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::ObjectStore;
use parking_lot::Mutex;

pub use self::reading::OpenFile;
use self::remote::Remote;
pub use self::remote::block_on;
use self::sandbox::Fence;
pub use self::sandbox::Sandbox;
pub use self::writing::NewFile;
use crate::error::{Error, Result};

/// Turns paths into [`Location`]s. Clones share their stores.
#[derive(Debug, Clone)]
pub struct Resolver {
    /// By `scheme://bucket`.
    stores: Arc<Mutex<HashMap<String, Arc<dyn ObjectStore>>>>,
    backoff: Duration,
    /// `None` for the operator's own SQL, which reaches everything.
    fence: Option<Fence>,
    /// What relative paths start from; empty for the working directory.
    pub folder: PathBuf,
}

impl Default for Resolver {
    fn default() -> Self {
        Self { stores: Arc::default(), backoff: Duration::from_millis(100), fence: None, folder: PathBuf::new() }
    }
}

impl Resolver {
    /// Serves every path under `url`, which is `scheme://bucket`, from `store`.
    pub fn register(&self, url: &str, store: Arc<dyn ObjectStore>) {
        self.stores.lock().insert(url.trim_end_matches('/').to_string(), store);
    }

    /// As [`register`](Self::register), but earlier clones stay as they are.
    pub fn with_store(self, url: &str, store: Arc<dyn ObjectStore>) -> Self {
        let own = Self { stores: Arc::new(Mutex::new(self.stores.lock().clone())), ..self };
        own.register(url, store);
        own
    }

    /// The wait before a failed request is first tried again. It doubles with each try.
    pub fn with_backoff(self, backoff: Duration) -> Self {
        Self { backoff, ..self }
    }

    /// One that reads only what `sandbox` allows, and so do its locations.
    pub fn confined(&self, sandbox: Arc<Sandbox>) -> Self {
        Self { fence: Some(Fence { sandbox, is_for_writing: false }), ..self.clone() }
    }

    /// One whose locations may be written to. In a sandbox, fewer paths allow that.
    pub fn for_writing(&self) -> Self {
        Self { fence: self.fence.clone().map(|fence| Fence { is_for_writing: true, ..fence }), ..self.clone() }
    }

    pub fn is_confined(&self) -> bool {
        self.fence.is_some()
    }

    /// Refuses a server that the sandbox does not list. Names are compared as they are written.
    #[cfg_attr(not(any(feature = "kafka", feature = "postgres")), expect(dead_code))]
    pub fn check_host(&self, host: &str, port: u16) -> Result<()> {
        self.fence.iter().try_for_each(|fence| fence.sandbox.check_host(host, port))
    }

    /// Checks a file on this machine that other code is about to open.
    pub fn local_file(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.fence.iter().try_for_each(|fence| fence.check_local(path.as_ref())).map(|()| path.as_ref().into())
    }

    /// Opens nothing. Glob characters are kept as they are.
    pub fn resolve(&self, path: &str) -> Result<Location> {
        let (scheme, bucket, key) = match Address::parse(path)? {
            Address::Local(path) => {
                return Ok(Location(Kind::Local(self.local_file(self.folder.join(path))?), self.fence.clone()));
            }
            Address::Remote { scheme, bucket, key } => (scheme, bucket, key),
        };
        let url = format!("{scheme}://{bucket}");
        self.fence.iter().try_for_each(|fence| fence.check_remote(&url, key))?;
        let mut stores = self.stores.lock();
        let store = match stores.get(&url) {
            Some(store) => store.clone(),
            None => stores.entry(url.clone()).or_insert(remote::connect(scheme, bucket)?).clone(),
        };
        let root = Remote { store, url: url.into(), key: String::new(), backoff: self.backoff };
        Ok(Location(Kind::Remote(root), self.fence.clone()).join(key))
    }
}

/// The parts of a path.
enum Address<'a> {
    Local(&'a Path),
    Remote { scheme: &'a str, bucket: &'a str, key: &'a str },
}

impl<'a> Address<'a> {
    fn parse(path: &'a str) -> Result<Self> {
        let is_scheme = |scheme: &str| scheme.len() > 1 && scheme.chars().all(|c| c.is_ascii_alphanumeric());
        let (scheme, rest) = match path.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) {
            None if path.is_empty() => return Err(Error::sql("the path is empty")),
            None => return Ok(Self::Local(path.as_ref())),
            Some(("file", rest)) => return Ok(Self::Local(rest.as_ref())),
            Some(parts) => parts,
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || bucket.contains(['@', ':']) {
            let hint = "write s3://bucket/path; the endpoint and credentials come from the AWS_* variables";
            return Err(Error::sql(format!("a path that starts with {scheme}:// must name a bucket")).with_hint(hint));
        }
        Ok(Self::Remote { scheme, bucket, key })
    }
}

/// A file or a folder, which need not exist. Every method blocks, may be called from any thread, and names the
/// location in its errors. What is written is durable on return, and appears whole or not at all.
#[derive(Clone)]
pub struct Location(Kind, Option<Fence>);

#[derive(Clone)]
enum Kind {
    Local(PathBuf),
    Remote(Remote),
}

/// A file as it was when it was listed.
#[derive(Debug, Clone)]
pub struct Entry {
    pub location: Location,
    /// Its path below the listed folder, with `/` between the parts; from [`Location::stat`], its name.
    pub relative: String,
    pub size: u64,
    pub modified: SystemTime,
    /// An object's entity tag, which changes with its contents.
    pub tag: Option<String>,
}

impl Location {
    /// `relative` may have several parts, with `/` between them.
    pub fn join(&self, relative: &str) -> Self {
        let parts = relative.split('/').filter(|part| !part.is_empty());
        let kind = match &self.0 {
            Kind::Local(path) => Kind::Local(parts.fold(path.clone(), |path, part| path.join(part))),
            Kind::Remote(remote) => {
                let parts: Vec<_> = remote.key.split_terminator('/').chain(parts).collect();
                Kind::Remote(Remote { key: parts.join("/"), ..remote.clone() })
            }
        };
        Self(kind, self.1.clone())
    }

    /// Asks the sandbox anew before each use, since links come and go.
    fn check(&self) -> Result<()> {
        self.1.iter().try_for_each(|fence| match &self.0 {
            Kind::Local(path) => fence.check_local(path),
            Kind::Remote(remote) => fence.check_remote(&remote.url, &remote.key),
        })
    }

    /// Puts a file that was found here in the same sandbox.
    fn adopt(&self, entry: Entry) -> Entry {
        Entry { location: Self(entry.location.0, self.1.clone()), ..entry }
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        match &self.0 {
            Kind::Local(path) => path.file_name().and_then(|name| name.to_str()).unwrap_or_default(),
            Kind::Remote(remote) => remote.key.rsplit('/').next().unwrap_or_default(),
        }
    }

    /// The path, if it is on this machine.
    pub fn local(&self) -> Option<&Path> {
        match &self.0 {
            Kind::Local(path) => Some(path),
            Kind::Remote(_) => None,
        }
    }

    /// The file here; `None` for a folder or for nothing.
    pub fn stat(&self) -> Result<Option<Entry>> {
        Ok(self.either("read", local::stat, Remote::stat)?.map(|entry| self.adopt(entry)))
    }

    /// All files below this folder, in no set order; none if it is missing.
    pub fn list(&self) -> Result<Vec<Entry>> {
        self.list_where(&|_| true)
    }

    /// As [`list`](Self::list), leaving out the files and folders whose name is not `wanted`.
    pub fn list_where(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Entry>> {
        let found =
            self.either("list", |path| local::list(path, wanted, self.1.as_ref()), |remote| remote.list(wanted));
        Ok(found?.into_iter().map(|entry| self.adopt(entry)).collect())
    }

    /// The whole file; `None` if it is missing.
    pub fn read(&self) -> Result<Option<Bytes>> {
        self.either("read", |path| Ok(local::found(std::fs::read(path))?.map(Bytes::from)), Remote::read)
    }

    /// Writes the file, replacing any that is there.
    pub fn put(&self, bytes: Bytes) -> Result<()> {
        self.either("write", |path| local::put(path, &bytes), |remote| remote.put(&bytes))
    }

    /// Writes the file unless one is there, and says whether it now holds `bytes`.
    pub fn create(&self, bytes: Bytes) -> Result<bool> {
        let created = self.either("write", |path| local::create(path, &bytes), |remote| remote.create(&bytes))?;
        // An earlier try may have arrived although its answer did not.
        Ok(created || self.read()?.is_some_and(|found| found == bytes))
    }

    /// Moves the file within its store or file system, and says whether there was one to move.
    pub fn move_to(&self, target: &Self) -> Result<bool> {
        self.check().and_then(|()| target.check())?;
        let moved = match (&self.0, &target.0) {
            (Kind::Local(from), Kind::Local(to)) => local::rename(from, to),
            (Kind::Remote(from), Kind::Remote(to)) => from.rename(to),
            _ => Err(Error::internal("they are in different stores")),
        };
        moved.map_err(|error| error.context(format!("cannot move {self} to {target}")))
    }

    /// Deletes the file, if there is one.
    pub fn delete(&self) -> Result<()> {
        self.either("delete", |path| Ok(local::found(std::fs::remove_file(path)).map(drop)?), Remote::delete)
    }

    /// Removes this folder if it is empty. An object store has no folders to remove.
    pub fn remove_if_empty(&self) {
        if let (Kind::Local(path), Ok(())) = (&self.0, self.check()) {
            let _ = std::fs::remove_dir(path);
        }
    }

    fn either<T>(
        &self,
        verb: &str,
        local: impl FnOnce(&Path) -> Result<T>,
        remote: impl FnOnce(&Remote) -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        let result = match &self.0 {
            Kind::Local(path) => local(path),
            Kind::Remote(object) => remote(object),
        };
        result.map_err(|error| self.cannot(verb, error))
    }

    /// The error for failing to do `verb` here.
    pub fn cannot(&self, verb: &str, cause: impl Into<Error>) -> Error {
        cause.into().context(format!("cannot {verb} {self}"))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Local(path) => write!(f, "{}", path.display()),
            Kind::Remote(remote) => write!(f, "{}/{}", remote.url, remote.key),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
