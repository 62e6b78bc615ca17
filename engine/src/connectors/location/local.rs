//! Files on this machine. Every write syncs the file and then its folder.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use super::{Entry, Fence, Kind, Location};
use crate::error::Result;

pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

fn entry(path: PathBuf, relative: String, metadata: &Metadata) -> Entry {
    let modified = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    Entry { location: Location(Kind::Local(path), None), relative, size: metadata.len(), modified, tag: None }
}

pub fn stat(path: &Path) -> Result<Option<Entry>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let file = found(fs::metadata(path))?.filter(|metadata| !metadata.is_dir());
    Ok(file.map(|metadata| entry(path.into(), name.into(), &metadata)))
}

pub fn list(root: &Path, wanted: &dyn Fn(&str) -> bool, fence: Option<&Fence>) -> Result<Vec<Entry>> {
    let (mut entries, mut folders) = (Vec::new(), vec![(root.to_path_buf(), String::new())]);
    while let Some((folder, prefix)) = folders.pop() {
        for child in found(fs::read_dir(&folder))?.into_iter().flatten() {
            let child = child?;
            let (path, name) = (child.path(), child.file_name().to_string_lossy().into_owned());
            if !wanted(&name) {
                continue;
            }
            let Some(metadata) = found(fs::metadata(&path))? else { continue };
            if let Some(fence) = fence
                && !child.file_type()?.is_file()
            {
                fence.check_local(&path)?;
            }
            if !metadata.is_dir() {
                entries.push(entry(path, format!("{prefix}{name}"), &metadata));
            } else if !(child.file_type()?.is_symlink() && leads_back(&path, &folder)) {
                folders.push((path, format!("{prefix}{name}/")));
            }
        }
    }
    Ok(entries)
}

/// Whether `link` names a folder on the way to it, so that following it would never end.
fn leads_back(link: &Path, folder: &Path) -> bool {
    let Ok(target) = link.canonicalize() else { return true };
    folder.ancestors().filter_map(|passed| passed.canonicalize().ok()).any(|passed| passed.starts_with(&target))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the name of `path` durable.
pub fn sync_name(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder_of(path))?.sync_all() } else { Ok(()) }
}

/// Runs `act`, making the folder of `path` if that is what it lacks. Others may remove empty folders meanwhile.
pub fn in_folder<T>(path: &Path, act: &mut dyn FnMut() -> io::Result<T>) -> io::Result<T> {
    let folder = folder_of(path);
    for _ in 0..3 {
        match act() {
            Err(error) if error.kind() == ErrorKind::NotFound && folder != Path::new(".") => {}
            other => return other,
        }
        match in_folder(folder, &mut || fs::create_dir(folder)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => sync_name(folder)?,
        }
    }
    act()
}

/// A hidden file in the folder of `path`, which goes when it is dropped.
pub fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
    in_folder(path, &mut || tempfile::Builder::new().prefix(".").suffix(".tmp").make_in(folder_of(path), create))
}

fn synced_beside(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = beside(path)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

pub fn put(path: &Path, bytes: &[u8]) -> Result<()> {
    synced_beside(path, bytes)?.persist(path).map_err(|failure| failure.error)?;
    Ok(sync_name(path)?)
}

pub fn create(path: &Path, bytes: &[u8]) -> Result<bool> {
    let created = match synced_beside(path, bytes)?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => return Err(failure.error.into()),
        outcome => outcome.is_ok(),
    };
    sync_name(path)?;
    Ok(created)
}

pub fn rename(from: &Path, to: &Path) -> Result<bool> {
    if !from.try_exists()? {
        return Ok(false);
    }
    in_folder(to, &mut || fs::rename(from, to))?;
    sync_name(to)?;
    Ok(true)
}
