//! The paths, hosts and secrets that SQL from the network may use.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result};

/// Where the system shows a process its own environment, memory and files.
const SYSTEM: [&str; 3] = ["/dev", "/proc", "/sys"];

/// By default it allows nothing. Every path in it is a [`root`](Self::root).
#[derive(Clone, Default)]
pub struct Sandbox {
    pub read_paths: Vec<PathBuf>,
    /// These may be read too.
    pub write_paths: Vec<PathBuf>,
    /// Refused even within an allowed path: the database, and the server's own files.
    pub private_paths: Vec<PathBuf>,
    /// Each host, with its one allowed port if not all are.
    pub hosts: Vec<(String, Option<u16>)>,
    /// What `${NAME}` means, in place of the environment.
    pub secrets: BTreeMap<String, String>,
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sandbox")
    }
}

/// A sandbox, as it applies to a reader or to a writer.
#[derive(Debug, Clone)]
pub struct Fence {
    pub sandbox: Arc<Sandbox>,
    pub is_for_writing: bool,
}

/// Where `path` leads, or would once it is made. `None` if a link on the way leads nowhere, or `..` follows a
/// folder that is not there.
fn real(path: &Path) -> Option<PathBuf> {
    let absolute: PathBuf = std::path::absolute(path).ok()?.components().collect();
    for start in absolute.ancestors() {
        match start.canonicalize() {
            Ok(found) => {
                return Some(found.components().chain(absolute.strip_prefix(start).ok()?.components()).collect());
            }
            Err(_) if start.is_symlink() || start.ends_with("..") => break,
            Err(_) => {}
        }
    }
    None
}

/// An object's address in the form that a [`Sandbox`] compares.
fn remote(url: &str, key: &str) -> PathBuf {
    format!("{}/{key}", url.replacen("s3a://", "s3://", 1)).into()
}

impl Fence {
    fn allows(&self, real: &Path) -> bool {
        let Sandbox { read_paths, write_paths, private_paths, .. } = &*self.sandbox;
        let is_under = |roots: &[PathBuf]| roots.iter().any(|root| real.starts_with(root));
        (is_under(write_paths) || (!self.is_for_writing && is_under(read_paths)))
            && !is_under(private_paths)
            && !SYSTEM.iter().any(|root| real.starts_with(root))
    }

    /// It says the same whatever is or is not there.
    fn refusal(&self, shown: impl fmt::Display) -> Error {
        let (verb, key) = if self.is_for_writing { ("write", "write_paths") } else { ("read", "read_paths") };
        Error::denied(format!("{shown} is not among the paths that this tenant may {verb}"))
            .with_hint(format!("the server's config lists them, as the tenant's {key}"))
    }

    pub fn check_local(&self, path: &Path) -> Result<()> {
        let is_allowed = |path: &Path| real(path).is_some_and(|real| self.allows(&real));
        // Going into a folder and out again would tell whether it is there.
        let left = path.ancestors().filter(|start| start.ends_with("..")).filter_map(Path::parent);
        let mut entered = left.filter(|folder| folder.file_name().is_some());
        if is_allowed(path) && entered.all(is_allowed) { Ok(()) } else { Err(self.refusal(path.display())) }
    }

    pub fn check_remote(&self, url: &str, key: &str) -> Result<()> {
        let address = remote(url, key);
        let climbs = address.components().any(|part| part == Component::ParentDir);
        if !climbs && self.allows(&address) { Ok(()) } else { Err(self.refusal(format!("{url}/{key}"))) }
    }

    /// Checks what was really opened, where the system tells: a link may have changed since `path` was checked.
    pub fn check_opened(&self, path: &Path, file: &File) -> Result<()> {
        #[cfg(unix)]
        if let Ok(opened) = std::fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)))
            && !self.allows(&opened)
        {
            return Err(self.refusal(path.display()));
        }
        Ok(())
    }
}

impl Sandbox {
    /// A folder, a file or `s3://bucket/prefix`, with every link followed.
    #[cfg(any(test, feature = "server"))]
    pub fn root(path: &str) -> Result<PathBuf> {
        match super::Address::parse(path)? {
            super::Address::Local(local) => real(local).ok_or_else(|| Error::io(format!("{path} leads nowhere"))),
            super::Address::Remote { scheme, bucket, key } => Ok(remote(&format!("{scheme}://{bucket}"), key)),
        }
    }

    pub fn check_host(&self, host: &str, port: u16) -> Result<()> {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if self.hosts.iter().any(|(name, only)| name.eq_ignore_ascii_case(host) && only.is_none_or(|only| only == port))
        {
            return Ok(());
        }
        Err(Error::denied(format!("{host}:{port} is not among the hosts that this tenant may reach"))
            .with_hint("the server's config lists them, as the tenant's hosts"))
    }

    pub fn secret(&self, name: &str) -> Result<String> {
        self.secrets.get(name).cloned().ok_or_else(|| {
            Error::denied(format!("this tenant has no secret {name}, and may not read the environment"))
                .with_hint("the server's config grants it, among the tenant's secrets")
        })
    }
}
