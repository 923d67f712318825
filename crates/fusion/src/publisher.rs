//! Holds the published model, assigns versions, and decides which devices get new weights.

use std::sync::{Arc, OnceLock};

use reticent_model::{
    Branch, Contrast, DeviceId, Evidence, Model, Predictor, Sensitivity, TrainingBounds,
    is_same_class,
};
use reticent_nn::Scratch;
use reticent_protocol::ModelVersion;

use crate::devices::DeviceRegistry;
use crate::plan::{Plan, PushSchedule};
use crate::prediction::{ModelSource, PublishedModel};
use crate::snapshot::v1::PublisherRecord;

/// Under [`PushSchedule::ByLabelCount`], weights are pushed when the new labels equal the examples
/// at the last push, or after this many.
const MAX_LABELS_BETWEEN_PUSHES: u64 = 10_000;

/// How much a model has been trained on.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrainingCounts {
    /// The labels learned since the site was created.
    pub label_count: u64,
    /// The examples in the replay buffer, including those of a table.
    pub example_count: u64,
}

/// The result of [`ModelPublisher::publish`].
pub struct Publication {
    pub version: ModelVersion,
    /// Whether the errors of earlier models are uninformative about this one.
    pub is_discontinuous: bool,
}

#[derive(Debug)]
pub struct ModelPublisher {
    predictor: Option<Arc<Predictor>>,
    version: ModelVersion,
    source: ModelSource,
    /// The last version whose classes do not start with those of its predecessor.
    reordered_version: Option<ModelVersion>,
    /// The `alarms` setting at the last push.
    pushed_alarms: Vec<String>,
    /// [`Plan::describe_policy`] at the last push.
    pushed_policy: String,
    /// The counts at the last push.
    pushed_counts: TrainingCounts,
    /// The contrasts of the published model's long-term expert, once a device has needed them.
    contrasts: OnceLock<Vec<Contrast>>,
    scratch: Scratch,
}

impl ModelPublisher {
    pub fn restore(plan: &Plan, record: PublisherRecord, predictor: Option<Predictor>) -> Self {
        ModelPublisher {
            predictor: predictor.map(Arc::new),
            version: record.version,
            source: if record.is_installed { ModelSource::Installed } else { ModelSource::Trained },
            reordered_version: record.reordered_version,
            pushed_alarms: record.pushed_alarms,
            pushed_policy: record.pushed_policy.unwrap_or_else(|| plan.describe_policy()),
            pushed_counts: TrainingCounts {
                label_count: record.pushed_label_count,
                example_count: record.pushed_example_count,
            },
            contrasts: OnceLock::new(),
            scratch: Scratch::default(),
        }
    }

    pub fn snapshot(&self) -> PublisherRecord {
        PublisherRecord {
            version: self.version,
            is_installed: self.source == ModelSource::Installed,
            reordered_version: self.reordered_version,
            pushed_alarms: self.pushed_alarms.clone(),
            pushed_policy: Some(self.pushed_policy.clone()),
            pushed_label_count: self.pushed_counts.label_count,
            pushed_example_count: self.pushed_counts.example_count,
        }
    }

    pub fn predictor(&self) -> Option<&Arc<Predictor>> {
        self.predictor.as_ref()
    }

    pub fn version(&self) -> ModelVersion {
        self.version
    }

    pub fn source(&self) -> ModelSource {
        self.source
    }

    /// Whether the class indices in verdicts of `version` are those of the published model.
    pub fn has_class_order_of(&self, version: Option<ModelVersion>) -> bool {
        version >= self.reordered_version
    }

    pub fn published(&self) -> Option<PublishedModel> {
        Some(PublishedModel { version: self.version, predictor: self.predictor.clone()? })
    }

    /// Publishes `predictor` under the next version, and marks the devices that need its weights.
    /// Without `counts`, no push is scheduled by them.
    pub fn publish(
        &mut self,
        plan: &Plan,
        predictor: Arc<Predictor>,
        source: ModelSource,
        counts: Option<TrainingCounts>,
        devices: &mut DeviceRegistry,
    ) -> Publication {
        (self.version, self.source) = (ModelVersion(self.version.0 + 1), source);
        self.contrasts.take();
        let previous_predictor = self.predictor.replace(predictor.clone());
        let (model, previous) =
            (predictor.model(), previous_predictor.as_deref().map(Predictor::model));
        let is_installed = source == ModelSource::Installed;
        let is_reordered =
            previous.is_some_and(|old| !model.task.classes().starts_with(old.task.classes()));
        if is_reordered {
            self.reordered_version = Some(self.version);
        }
        let is_push_due = is_installed
            || is_reordered
            || previous.is_none()
            || counts.is_some_and(|counts| self.is_push_due(plan, counts.label_count));
        if is_push_due {
            self.pushed_counts = counts.unwrap_or(self.pushed_counts);
            self.pushed_alarms.clone_from(&plan.alarms);
            self.pushed_policy = plan.describe_policy();
        }
        for (index, member) in model.members.iter().enumerate() {
            let has_same_shape =
                previous.and_then(|previous| previous.members.get(index)).is_some_and(|previous| {
                    previous.device == member.device
                        && previous.branch.has_same_shape(&member.branch)
                });
            devices.handle_new_model(member.device, is_push_due || !has_same_shape);
        }
        let has_new_task = previous.is_some_and(|previous| previous.task != model.task);
        Publication { version: self.version, is_discontinuous: is_installed || has_new_task }
    }

    fn is_push_due(&self, plan: &Plan, label_count: u64) -> bool {
        let interval = MAX_LABELS_BETWEEN_PUSHES.min(self.pushed_counts.example_count);
        match plan.capabilities().push_schedule {
            PushSchedule::FirstModelOnly => false,
            PushSchedule::ByLabelCount => label_count >= self.pushed_counts.label_count + interval,
            PushSchedule::EveryModel => true,
        }
    }

    /// Returns the branch that device `id` should run, or `None` if the model has none for it.
    /// Unless `is_gated`, the device sends nearly every slice, and gets no sensitivity.
    pub fn build_branch(
        &self,
        plan: &Plan,
        id: DeviceId,
        is_gated: bool,
    ) -> Option<(ModelVersion, Branch)> {
        let (model, options) = (self.predictor.as_ref()?.model(), plan.capabilities().branch);
        let index = model.find_member_index(id)?;
        let mut branch = match options.includes_trunk {
            true => model.build_global_branch(index),
            false => model.members[index].branch.clone(),
        };
        if !options.propagates_variance {
            branch.layers.iter_mut().for_each(|layer| layer.dropout = 0.0);
        }
        if let Some(ensemble) =
            model.ensemble.as_ref().filter(|_| options.has_sensitivity && is_gated)
        {
            let expert = &ensemble.experts[0];
            let contrasts = self
                .contrasts
                .get_or_init(|| Sensitivity::list_contrasts(expert, model.output_spec()));
            branch.triggers.sensitivity = Sensitivity::new(expert, contrasts, id);
        }
        if !options.detects_outliers {
            branch.triggers.bounds = TrainingBounds::default();
        }
        if options.detects_alarms {
            let alarm_classes = plan.find_alarm_classes(&model.task);
            branch.triggers.alarms = alarm_classes.map(|class| class as u8).collect();
        }
        Some((self.version, branch))
    }

    /// For branches that include the trunk, returns each device's context: the contribution of the
    /// other devices' latest slices to the trunk's first layer.
    pub fn compute_contexts(
        &mut self,
        plan: &Plan,
        devices: &DeviceRegistry,
    ) -> Vec<(DeviceId, Vec<f32>)> {
        let Some(predictor) =
            self.predictor.as_ref().filter(|_| plan.capabilities().branch.includes_trunk)
        else {
            return Vec::new();
        };
        let latest_slices = devices.all().iter().map(|device| device.latest_slice().cloned());
        let evidence = Vec::from_iter(latest_slices.map(|slice| Evidence {
            slice,
            verdict: None,
            held_since: None,
        }));
        let ids = predictor.model().members.iter().map(|member| member.device);
        ids.zip(predictor.compute_contexts(&evidence, &mut self.scratch)).collect()
    }

    pub fn find_model_to_republish(&self, plan: &Plan) -> Option<Model> {
        let is_outdated =
            self.pushed_alarms != plan.alarms || self.pushed_policy != plan.describe_policy();
        Some(self.predictor.as_ref().filter(|_| is_outdated)?.model().clone())
    }

    pub fn list_unlearned_alarms(&self, plan: &Plan) -> Vec<String> {
        let classes =
            self.predictor.as_ref().map_or_default(|predictor| predictor.model().task.classes());
        let is_learned = |alarm: &str| classes.iter().any(|class| is_same_class(class, alarm));
        plan.alarms.iter().filter(|alarm| !is_learned(alarm)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Policy;
    use crate::test_support::{build_plan, build_settings, connect_devices, train_predictor};

    #[test]
    fn policy_change_republishes_model_once() {
        let plan = build_plan();
        let (predictor, mut devices) = (train_predictor(&plan), connect_devices(&plan, 1));
        let mut publisher = ModelPublisher::restore(&plan, PublisherRecord::default(), None);
        publisher.publish(&plan, predictor.clone(), ModelSource::Trained, None, &mut devices);
        for policy in Policy::ALL.into_iter().rev() {
            let mut settings = build_settings();
            settings.sampling.policy = policy;
            let plan = settings.try_into().unwrap();
            let model = publisher.find_model_to_republish(&plan);
            assert_eq!(model.as_ref(), Some(predictor.model()), "{policy}");
            publisher.publish(&plan, predictor.clone(), ModelSource::Installed, None, &mut devices);
            assert_eq!(publisher.find_model_to_republish(&plan), None, "{policy}");
        }
    }

    #[test]
    fn push_interval_doubles_up_to_limit() {
        let plan = build_plan();
        let (predictor, mut devices) = (train_predictor(&plan), connect_devices(&plan, 1));
        let mut publisher = ModelPublisher::restore(&plan, PublisherRecord::default(), None);
        let mut pushes = Vec::from_iter((2_000..=40_000).step_by(1_000).map(|label_count| {
            let (source, counts) =
                (ModelSource::Trained, TrainingCounts { label_count, example_count: label_count });
            publisher.publish(&plan, predictor.clone(), source, Some(counts), &mut devices);
            publisher.pushed_counts.label_count
        }));
        pushes.dedup();
        assert_eq!(pushes, [2_000, 4_000, 8_000, 16_000, 26_000, 36_000]);
        assert_eq!(publisher.version(), ModelVersion(39));
    }

    #[test]
    fn only_installed_model_is_discontinuous() {
        let plan = build_plan();
        let (predictor, mut devices) = (train_predictor(&plan), connect_devices(&plan, 1));
        let mut publisher = ModelPublisher::restore(&plan, PublisherRecord::default(), None);
        let flags =
            [ModelSource::Trained, ModelSource::Trained, ModelSource::Installed].map(|source| {
                publisher
                    .publish(&plan, predictor.clone(), source, None, &mut devices)
                    .is_discontinuous
            });
        assert_eq!(flags, [false, false, true]);
    }
}
