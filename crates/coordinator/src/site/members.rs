//! The enrolled devices and applications. Each has a file with its role and the hash of its token.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reticent_broker::token::TokenHash;
use reticent_protocol::Name;
use reticent_service::Secret;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Publishes to its own uplink topic, and subscribes to its own downlink topic.
    Device,
    /// Reads predictions, alerts and status, and posts labels.
    Application,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub role: Role,
    pub token_hash: TokenHash,
}

/// A directory of members. It is created with its first member.
#[derive(Debug)]
pub struct Members {
    directory: PathBuf,
}

impl Members {
    pub(super) fn new(directory: PathBuf) -> Self {
        Members { directory }
    }

    pub fn load_all(&self) -> Result<BTreeMap<Name, Member>> {
        let (context, mut members) =
            (|| describe_failure("read", &self.directory), BTreeMap::new());
        if self.directory.try_exists().with_context(context)? {
            for entry in self.directory.read_dir().with_context(context)? {
                let file_name = entry?.file_name();
                let name =
                    file_name.to_str().and_then(|name| name.strip_suffix(".json")?.parse().ok());
                if let Some(name) = name {
                    members.extend(self.load(&name)?.map(|member| (name, member)));
                }
            }
        }
        Ok(members)
    }

    pub fn load(&self, name: &Name) -> Result<Option<Member>> {
        let path = self.build_path(name);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        path.exists().then(read).transpose().with_context(|| describe_failure("read", &path))
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.build_path(name).exists()
    }

    /// Fails if a member called `name` exists.
    pub fn add(&self, name: &Name, member: &Member) -> Result<()> {
        let (path, record) = (self.build_path(name), serde_json::to_string(member)?);
        (DirBuilder::new().recursive(true).mode(0o700).create(&self.directory))
            .and_then(|()| Secret::from(record).write(&path))
            .with_context(|| describe_failure("write", &path))
    }

    pub fn remove(&self, name: &Name) -> Result<()> {
        let path = self.build_path(name);
        fs::remove_file(&path).with_context(|| describe_failure("remove", &path))
    }

    fn build_path(&self, name: &Name) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }
}

fn describe_failure(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}
