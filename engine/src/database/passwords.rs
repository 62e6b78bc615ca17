//! Keeps passwords out of the snapshots. A definition that spells one out is saved in a file of its own, which the
//! manifest names beside a copy without it.

use std::collections::BTreeMap;

use tailrace_sql::Create;

use super::catalog::Catalog;
use super::define::creation;
use crate::connectors::Location;
use crate::error::{Error, Result};
use crate::secrets::{spells_out_password, without};

#[derive(Debug)]
pub struct Passwords {
    folder: Location,
    /// By the whole definition: its text for the manifest, and the name of its file.
    kept: BTreeMap<String, (String, String)>,
    /// The files that may be there. Those that no definition needs go after the next snapshot.
    files: Vec<String>,
}

pub fn has_password(create: &Create) -> bool {
    create.options.iter().any(spells_out_password)
}

fn without_passwords(definition: &str) -> Result<String> {
    let parsed = tailrace_sql::parse(definition)?;
    let options = parsed.iter().filter_map(|parsed| creation(&parsed.statement)).flat_map(|(_, own)| &own.options);
    let hidden: Vec<_> = options.filter(|option| spells_out_password(option)).map(|option| option.span).collect();
    Ok(without(definition, (1, 1).into(), &hidden).collect())
}

impl Passwords {
    pub fn open(folder: Location) -> Result<Self> {
        let files = folder.list()?.into_iter().map(|entry| entry.relative).collect();
        Ok(Self { folder, kept: BTreeMap::new(), files })
    }

    /// The whole definition in `file`. The inner error says that the file is gone.
    pub fn read(&self, file: &str) -> Result<Result<String>> {
        let location = self.folder.join(file);
        let gone = || {
            Error::io(format!("its password was in {location}, which is gone"))
                .with_hint("give it again with CREATE OR REPLACE")
        };
        Ok(location.read()?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok_or_else(gone))
    }

    /// Notes what the newest manifest has for a definition.
    pub fn adopt(&mut self, create: &Create, shown: String, file: String) {
        self.kept.insert(create.canonical.clone(), (shown, file));
    }

    /// Writes the files that a snapshot of `catalog` will name.
    pub fn write(&mut self, catalog: &Catalog) -> Result<()> {
        for create in catalog.objects.iter().map(|object| &object.create) {
            if has_password(create) && !self.kept.contains_key(&create.canonical) {
                let (shown, file) =
                    (without_passwords(&create.canonical)?, format!("{:016x}.sql", rand::random::<u64>()));
                self.make_folder().map_err(|error| self.folder.cannot("write", error))?;
                self.files.push(file.clone());
                self.folder.join(&file).put(create.canonical.clone().into())?;
                self.adopt(create, shown, file);
            }
        }
        Ok(())
    }

    /// On this machine, only the owner may enter it.
    fn make_folder(&self) -> std::io::Result<()> {
        let Some(path) = self.folder.local() else { return Ok(()) };
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(path)?;
        path.parent().map_or(Ok(()), |database| std::fs::File::open(database)?.sync_all())
    }

    /// A definition as the manifest has it, and its file if it has one.
    pub fn saved(&self, create: &Create) -> (String, Option<String>) {
        match self.kept.get(&create.canonical) {
            Some((shown, file)) => (shown.clone(), Some(file.clone())),
            None => (create.canonical.clone(), None),
        }
    }

    /// Deletes the passwords that `catalog` no longer has, now that a snapshot of it is committed.
    pub fn collect(&mut self, catalog: &Catalog) {
        let Self { folder, kept, files } = self;
        kept.retain(|definition, _| catalog.objects.iter().any(|object| object.create.canonical == *definition));
        files.retain(|file| kept.values().any(|(_, own)| own == file) || folder.join(file).delete().is_err());
    }
}
