//! Creates and copies the directories of sites and fleets.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

use crate::site::{CONFIG_FILE, FLEET_CONFIG_FILE, STATE_DIRECTORY};

/// Calls `populate` on a private temporary directory and renames that, so `directory` is complete
/// and durable, or absent.
pub fn create_atomically(
    directory: &Path,
    populate: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let directory = std::path::absolute(directory)?;
    let parent_directory = directory.parent().context("the path has no parent")?;
    fs::create_dir_all(parent_directory)?;
    let staging_directory = tempfile::Builder::new()
        .prefix(".reticent-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent_directory)?;
    populate(staging_directory.path())?;
    sync_recursively(staging_directory.path())?;
    fs::rename(&staging_directory, &directory)?;
    Ok(File::open(parent_directory)?.sync_all()?)
}

/// Copies the regular files under `source`, following symbolic links. Skips the `state` directories
/// of sites, fleets and agents, which hold open databases.
pub fn copy_files(source: &Path, destination: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(destination)?;
    for entry in source.read_dir()? {
        let entry = entry?;
        let (path, destination_path) = (entry.path(), destination.join(entry.file_name()));
        let is_state = entry.file_name() == STATE_DIRECTORY
            && [CONFIG_FILE, FLEET_CONFIG_FILE, "agent.toml"]
                .iter()
                .any(|name| source.join(name).exists());
        if path.is_file() {
            fs::copy(&path, &destination_path)
                .with_context(|| format!("cannot copy {}", path.display()))?;
        } else if path.is_dir() && !is_state {
            copy_files(&path, &destination_path)?;
        }
    }
    Ok(())
}

fn sync_recursively(path: &Path) -> Result<()> {
    if path.is_dir() {
        for entry in path.read_dir()? {
            sync_recursively(&entry?.path())?;
        }
    }
    Ok(File::open(path)?.sync_all()?)
}
