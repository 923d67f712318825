//! `training/learner.db`: the learner and its replay examples.
//!
//! The optimiser state is several times the size of the model. A separate database lets the
//! training thread write it without delaying predictions. After a crash this database can be one
//! job ahead of `coordinator.db`, in which case that job's examples are trained on twice.
//!
//! Every job commits its examples and its step count. The learner's metadata is checkpointed
//! periodically, and its network only after an edit or a rebuild. Otherwise a loaded learner
//! continues from the published model, with new optimiser moments.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use reticent_fusion::TrainingResult;
use reticent_learn::{Example, Learner, OptimiserProgress, Origin};
use reticent_model::{Label, Model};
use reticent_service::storage::{Cbor, Database, Key, Migration, Schema};

use super::sql::PAGE_BYTES;

pub(super) const DIRECTORY: &str = "training";
pub(super) const SCHEMA: Schema = Schema {
    file_name: "learner.db",
    application_id: i32::from_be_bytes(*b"RtLe"),
    page_bytes: PAGE_BYTES,
    migrations: &[Migration::Sql(FORMAT_1_TABLES), Migration::Sql(PROGRESS_TABLE)],
};
const FORMAT_1_TABLES: &str = "
    CREATE TABLE learner (piece BLOB NOT NULL);
    CREATE TABLE examples (origin INTEGER PRIMARY KEY, example BLOB NOT NULL);
";
/// It has one row while training is ahead of the checkpoint in `learner`.
const PROGRESS_TABLE: &str =
    "CREATE TABLE progress (id INTEGER PRIMARY KEY, steps INTEGER NOT NULL)";

/// The database is read and written in order, so a larger page cache would not be used.
const CACHE_KIBIBYTES: i32 = 100;
/// The training steps between two checkpoints: 128 batches at the default settings.
const CHECKPOINT_STEPS: u64 = 1_024;

/// A handle to the database that can be cloned and sent to the training thread.
#[derive(Clone, Debug)]
pub struct LearnerStore(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    /// `None` once the store is closed.
    directory: Option<PathBuf>,
    /// `None` while the learner is unloaded.
    database: Option<Database>,
    /// The metadata of the unloaded learner, which is newer than the checkpoint.
    unloaded_learner: Option<Learner>,
    /// The progress at the last checkpoint, or else at the first load of a learner with a model.
    checkpoint: Option<OptimiserProgress>,
}

impl State {
    fn open_database(&mut self) -> Result<&Database> {
        let directory = self.directory.as_ref().context("the fleet has been closed")?;
        Ok(match &mut self.database {
            Some(database) => database,
            closed => closed.insert(Database::open(directory, &SCHEMA, CACHE_KIBIBYTES)?),
        })
    }
}

/// Table rows have negative keys, so they sort before all rounds.
fn to_example_key(origin: Origin) -> i64 {
    match origin {
        Origin::Row(row) => i64::MIN + row as i64,
        Origin::Round(round) => round.0.try_into().unwrap_or(i64::MAX),
    }
}

fn load_examples(database: &Database, learner: &mut Learner) -> Result<()> {
    database.query_all("SELECT example FROM examples ORDER BY origin", (), |row| {
        row.get(0).map(|Cbor(example)| learner.add_example(example))
    });
    Ok(database.commit()?)
}

fn save_example(database: &Database, example: &Example) {
    let sql = "INSERT OR REPLACE INTO examples VALUES (?, ?)";
    database.execute_cached(sql, (to_example_key(example.origin), Cbor(example)));
}

fn save_progress(database: &Database, steps: u64) {
    database.execute_cached("INSERT OR REPLACE INTO progress VALUES (0, ?)", [Key(steps)]);
}

/// Returns the examples in `state_directory`, oldest first, whether or not its daemon is running.
pub fn read_examples(state_directory: &Path) -> Result<Vec<Example>> {
    let database = Database::open_for_backup(&state_directory.join(DIRECTORY), &SCHEMA)?;
    let mut learner = database.read_chunked("learner").unwrap_or(Learner::new(0));
    load_examples(&database, &mut learner)?;
    let mut examples = Vec::from_iter(learner.iter_examples_by_class().flatten().cloned());
    examples.sort_by_key(|example| example.origin);
    Ok(examples)
}

impl LearnerStore {
    pub fn open(state_directory: &Path) -> Result<Self> {
        let directory = Some(state_directory.join(DIRECTORY));
        let mut state =
            State { directory, database: None, unloaded_learner: None, checkpoint: None };
        state.open_database()?;
        Ok(LearnerStore(Arc::new(Mutex::new(state))))
    }

    /// Loads the learner with its examples, or returns a new learner if none is stored.
    pub fn load_learner(&self, published_model: Option<&Model>) -> Result<Learner> {
        let state = &mut *self.lock();
        let unloaded_learner = state.unloaded_learner.take();
        let database = state.open_database()?;
        let steps = database.query_first("SELECT steps FROM progress", (), |row| row.get(0));
        let mut learner = (unloaded_learner.filter(|_| steps.is_some()))
            .or_else(|| database.read_chunked("learner"))
            .unwrap_or(Learner::new(0));
        if let Some((Key(steps), model)) = steps.zip(published_model) {
            learner.skip_to(model.clone(), steps);
        }
        load_examples(database, &mut learner)?;
        state.checkpoint = state.checkpoint.or(learner.progress());
        Ok(learner)
    }

    /// Closes the database, and frees all of `learner` that [`load_learner`](Self::load_learner) restores.
    pub fn unload_learner(&self, learner: &Learner) {
        let state = &mut *self.lock();
        (state.database, state.unloaded_learner) = (None, Some(learner.copy_metadata()));
    }

    /// Stores a learner that continues from `model`, with `examples` as table rows. The model counts
    /// as imported only if the examples lack one of its classes.
    pub fn save_import(&self, model: &Model, examples: &[Example]) -> Result<()> {
        let state = &mut *self.lock();
        let (database, mut learner) = (state.open_database()?, Learner::new(0));
        for (row, example) in (0..).zip(examples) {
            save_example(database, &Example { origin: Origin::Row(row), ..example.clone() });
        }
        let has_example = |class: &Arc<str>| {
            examples.iter().any(|example| example.label == Label::Class(class.clone()))
        };
        if !examples.is_empty() && model.task.classes().iter().all(has_example) {
            learner.skip_to(model.clone(), 0);
        }
        learner.load_model(model.clone());
        database.write_chunked("learner", &learner.copy_metadata());
        save_progress(database, 0);
        Ok(database.commit()?)
    }

    /// Commits the progress of `result`, and the examples that the job added and removed.
    /// `has_edits` forces a checkpoint of the network, because the published model does not record edits.
    pub fn save_result(&self, result: &TrainingResult, has_edits: bool) -> Result<()> {
        let state = &mut *self.lock();
        let mut checkpoint = state.checkpoint;
        let database = state.open_database()?;
        result.added.iter().for_each(|example| save_example(database, example));
        for &origin in &result.removed {
            database
                .execute_cached("DELETE FROM examples WHERE origin = ?", [to_example_key(origin)]);
        }
        match (checkpoint, result.learner.progress()) {
            (Some(stored), Some(current))
                if !has_edits && current.initial_examples == stored.initial_examples =>
            {
                if current.steps >= stored.steps + CHECKPOINT_STEPS {
                    database.write_chunked("learner", &result.learner.copy_metadata());
                    checkpoint = Some(current);
                }
                save_progress(database, current.steps);
            }
            (_, current) => {
                database.write_chunked("learner", &result.learner);
                database.execute_cached("DELETE FROM progress", ());
                checkpoint = current;
            }
        }
        database.commit()?;
        state.checkpoint = checkpoint;
        Ok(())
    }

    /// Closes the database for every clone, whose later calls fail.
    pub fn close(&self) {
        let state = &mut *self.lock();
        (state.directory, state.database) = (None, None);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
