//! The two SQLite databases of a fleet, `coordinator.db` and `training/learner.db`, and the journal
//! that the fleets of a site share.

mod alerts;
mod class_renames;
mod evidence_cache;
mod evidence_table;
mod held_slices;
mod history;
mod journal;
mod learner_store;
mod model_codec;
mod parts;
mod patch;
mod prediction_codec;
mod redo;
mod retention;
mod rollup;
mod rollup_tree;
mod slice_journal;
mod snapshot;
mod sql;
mod store;

pub use self::history::{ALL_ROUNDS, History};
pub use self::journal::{JOURNAL_DIRECTORY, Journal};
pub use self::learner_store::{LearnerStore, read_examples};
pub use self::model_codec::encode_model;
pub use self::rollup::{Buckets, Counts, Rollup, Series, Statistics};
pub use self::rollup_tree::FAN_OUT;
pub use self::snapshot::{copy_closed_databases, copy_databases, delete_databases};
pub use self::store::Store;
