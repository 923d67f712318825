//! The threads on which all fleets train, and one fleet's use of them.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use reticent_fusion::TrainingJob;
use reticent_learn::Learner;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::block_in_place;
use tracing::Span;

use crate::host::{CompletedJob, Host};

const NICENESS: i32 = 10;
/// With two, one long job does not delay all others.
const MIN_THREADS: usize = 2;

/// Admits a bounded number of jobs, in order of arrival.
#[derive(Clone)]
pub struct TrainingPool(Arc<Semaphore>);

impl TrainingPool {
    pub fn new() -> Self {
        let core_count = thread::available_parallelism().map_or(1, NonZero::get);
        TrainingPool(Arc::new(Semaphore::new(core_count.max(MIN_THREADS))))
    }

    /// Runs `work` at low priority, once it has a permit. Returns the result with that permit.
    ///
    /// The work has its own thread, because an unprivileged thread cannot regain its priority.
    async fn run<T: Send + 'static>(
        self,
        permit: Option<OwnedSemaphorePermit>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit)> {
        let permit = match permit {
            Some(permit) => permit,
            None => self.0.acquire_owned().await?,
        };
        let ((sender, result), span) = (oneshot::channel(), Span::current());
        thread::Builder::new().name("training".into()).spawn(move || {
            // On Linux this sets the priority of the calling thread only.
            _ = rustix::process::setpriority_process(None, NICENESS);
            _ = sender.send(span.in_scope(work).map(|value| (value, permit)));
        })?;
        result.await.context("training panicked; report this as a bug")?
    }
}

pub enum TrainingEvent {
    Loaded(Box<Learner>),
    Trained(Box<CompletedJob>),
}

/// Runs one fleet's jobs, and loads its learner for each if that is too large to stay in memory.
pub struct FleetTraining {
    pool: TrainingPool,
    work: Option<BoxFuture<'static, Result<(TrainingEvent, OwnedSemaphorePermit)>>>,
    /// Held from the loading of the learner until its job starts, so that the pool also bounds the
    /// number of such learners in memory.
    permit: Option<OwnedSemaphorePermit>,
    is_learner_unloaded: bool,
}

impl FleetTraining {
    pub fn new(pool: TrainingPool) -> Self {
        FleetTraining { pool, work: None, permit: None, is_learner_unloaded: false }
    }

    pub fn start_job(&mut self, host: &Host, job: Box<TrainingJob>) {
        let trainer = host.trainer().clone();
        self.start_work(move || Ok(TrainingEvent::Trained(Box::new(trainer.run(*job)?))));
    }

    fn start_work(&mut self, work: impl FnOnce() -> Result<TrainingEvent> + Send + 'static) {
        self.work = Some(self.pool.clone().run(self.permit.take(), work).boxed());
    }

    /// Waits for the result of the current work. Cancel-safe.
    pub async fn next_event(&mut self) -> Result<TrainingEvent> {
        let Some(work) = &mut self.work else { return std::future::pending().await };
        let result = work.await;
        self.work = None;
        let (event, permit) = result?;
        self.is_learner_unloaded = false;
        self.permit = matches!(event, TrainingEvent::Loaded(_)).then_some(permit);
        Ok(event)
    }

    /// Starts loading the learner if a job is due. Otherwise unloads it if it exceeds `max_bytes`.
    pub fn manage_learner(&mut self, host: &mut Host, max_bytes: usize) {
        if self.work.is_some() {
            return;
        }
        if !self.is_learner_unloaded && host.measure_idle_learner() > Some(max_bytes) {
            self.is_learner_unloaded = block_in_place(|| host.unload_learner());
        }
        if self.is_learner_unloaded
            && host.fusion().is_training_due()
            && let Some(predictor) = host.fusion().share_predictor()
        {
            let trainer = host.trainer().clone();
            let load = move || Ok(Box::new(trainer.load_learner(predictor.model())?));
            self.start_work(move || load().map(TrainingEvent::Loaded));
        }
        self.permit = None;
    }
}
