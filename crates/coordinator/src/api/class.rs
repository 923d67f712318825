//! Requests that rename, merge and delete classes.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use reticent_model::is_same_class;
use reticent_signal::{parse_class_name, validate_class_name};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, clap::Subcommand)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum ClassEdit {
    /// Rename a class in the labels, the predictions and the model
    Rename {
        /// The current name
        from: String,
        /// The new name. It must not be the name of another class
        to: String,
    },
    /// Move all labels of a class to another class, and retrain the model
    Merge {
        /// The class to remove
        from: String,
        /// The class that receives its labels
        into: String,
    },
    /// Clear all labels of a class, and retrain the model without it
    Delete {
        /// The class to delete
        class: String,
    },
}

/// A validated [`ClassEdit`], with the names as the fleet spells them.
#[derive(Debug, PartialEq, Eq)]
pub struct ResolvedEdit {
    pub class: Arc<str>,
    /// An existing class for a merge, a new name for a rename, and `None` for a deletion.
    pub replacement: Option<Arc<str>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ClassEditResponse {
    /// The number of labelled rounds that changed.
    pub rounds: u64,
}

/// Validates and normalises the name of a class.
pub fn parse_class(text: &str) -> Result<String> {
    let name = parse_class_name(text)
        .with_context(|| format!("{text:?} denotes a missing label; expected a class name"))?;
    validate_class_name(&name)?;
    Ok(name)
}

impl ClassEdit {
    /// Validates the edit against the fleet's `classes` and the `alarms` setting.
    pub fn resolve(&self, classes: &[Arc<str>], alarms: &[String]) -> Result<ResolvedEdit> {
        let find_class = |name: &str| classes.iter().find(|class| is_same_class(class, name));
        let require_class = |text: &str| {
            let class = find_class(&parse_class(text)?).cloned();
            class.with_context(|| format!("unknown class {text:?}; expected one of {classes:?}"))
        };
        let (from, to) = match self {
            ClassEdit::Delete { class } => {
                return Ok(ResolvedEdit { class: require_class(class)?, replacement: None });
            }
            ClassEdit::Merge { from, into } => (require_class(from)?, require_class(into)?),
            ClassEdit::Rename { from, to } => {
                let (from, to) = (require_class(from)?, parse_class(to)?);
                if let Some(existing) = find_class(&to).filter(|&class| *class != from) {
                    bail!("the class {existing:?} exists; use `merge` to combine {from:?} with it");
                }
                (from, to.into())
            }
        };
        ensure!(from != to, "both names are {from:?}; expected two different names");
        let is_alarm = |class: &str| alarms.iter().any(|alarm| is_same_class(alarm, class));
        ensure!(
            is_alarm(&to) || !is_alarm(&from),
            "{from:?} is in `alarms` and {to:?} is not, so the alarm would stop working. Change `alarms` and restart the daemon first"
        );
        Ok(ResolvedEdit { class: from, replacement: Some(to) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn resolve(edit: Value) -> Result<ResolvedEdit> {
        let edit: ClassEdit = serde_json::from_value(edit).unwrap();
        edit.resolve(&["Busy", "idle", "leak"].map(Arc::from), &["leak", "flood"].map(String::from))
    }

    #[test]
    fn names_match_case_insensitively() {
        for (edit, from, to) in [
            (json!({ "rename": { "from": "BUSY", "to": " busy" } }), "Busy", "busy"),
            (json!({ "merge": { "from": "idle", "into": "busy" } }), "idle", "Busy"),
            (json!({ "rename": { "from": "leak", "to": "Flood" } }), "leak", "Flood"),
        ] {
            assert_eq!(
                resolve(edit).unwrap(),
                ResolvedEdit { class: from.into(), replacement: Some(to.into()) }
            );
        }
    }

    #[test]
    fn invalid_edits_are_rejected() {
        for (edit, expected) in [
            (json!({ "rename": { "from": "idle", "to": "busy" } }), "use `merge`"),
            (json!({ "rename": { "from": "idle", "to": "" } }), "missing label"),
            (json!({ "rename": { "from": "leak", "to": "drip" } }), "alarms"),
            (json!({ "merge": { "from": "idle", "into": "bussy" } }), "unknown class"),
            (json!({ "merge": { "from": "idle", "into": "IDLE" } }), "two different"),
            (json!({ "delete": { "class": "fire" } }), "unknown class"),
        ] {
            let message = resolve(edit).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
