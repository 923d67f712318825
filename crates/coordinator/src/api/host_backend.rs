//! Runs requests on the [`Host`] of a fleet.

use reticent_fusion::Event;

use super::class::{ClassEdit, ClassEditResponse, ResolvedEdit};
use super::dispatch::Backend;
use super::label::{LabelRequest, LabelResponse, MAX_LABEL_ROUNDS, ResolvedLabels, resolve_labels};
use super::recall::RecallResponse;
use super::request::{ApiError, Command, Responder, Response};
use super::view::FleetView;
use crate::host::{Host, LabelSummary};
use crate::storage::History;

/// Label requests are refused while more rounds than this are queued.
const MAX_QUEUED_ROUNDS: u64 = 2 * MAX_LABEL_ROUNDS;

impl Backend for Host {
    fn view(&mut self) -> FleetView<'_, impl History> {
        FleetView {
            now: self.now(),
            fleet: self.fleet(),
            fusion: self.fusion(),
            history: self.store(),
            metadata: self.metadata(),
            trend: self.trend(),
            is_broker_connected: false,
            replay: None,
        }
    }

    fn execute(&mut self, command: Command, responder: Responder) {
        let reply = match command {
            Command::Label(requests) => return enqueue_labels(self, &requests, responder),
            Command::EditClass(edit) => return edit_class(self, &edit, responder),
            Command::Rollback(version) => self.roll_back(version).map(Response::RolledBack),
            Command::Recall(request) => request.resolve_rounds(&self.view()).map(|rounds| {
                self.handle_event(Event::Recall(rounds.clone()));
                Response::Recalled(RecallResponse { rounds })
            }),
            Command::Flush => Ok(Response::Empty),
            Command::RetireDevice(name) => {
                self.retire_device(&name);
                Ok(Response::Empty)
            }
        };
        self.call_after_commit(|| responder.send(reply.map_err(ApiError::from)));
    }
}

fn enqueue_labels(host: &mut Host, requests: &[LabelRequest], responder: Responder) {
    let queued_count = host.queued_label_count();
    if queued_count > MAX_QUEUED_ROUNDS {
        return responder.send(Err(ApiError::unavailable(format_args!(
            "labels for {queued_count} rounds are queued, and the limit is {MAX_QUEUED_ROUNDS}; retry later"
        ))));
    }
    let resolved = resolve_labels(&host.view(), requests);
    match resolved {
        Ok(ResolvedLabels { spans, new_classes }) => {
            let classes = new_classes.clone();
            let respond = |summary| {
                responder.send(Ok(Response::Labelled(LabelResponse { summary, new_classes })));
            };
            host.enqueue_labels(spans, &classes, Box::new(respond));
        }
        Err(error) => responder.send(Err(error.into())),
    }
}

fn edit_class(host: &mut Host, edit: &ClassEdit, responder: Responder) {
    // Queued labels could name the class, and a queued edit could remove it.
    if host.has_queued_labels() {
        return responder.send(Err(ApiError::unavailable(
            "labels or a class edit are still being stored; retry later",
        )));
    }
    match edit.resolve(&host.metadata().classes, &host.fusion().plan().alarms) {
        Ok(ResolvedEdit { class, replacement }) => {
            let respond = move |LabelSummary { rounds, .. }| {
                responder.send(Ok(Response::ClassEdited(ClassEditResponse { rounds })));
            };
            host.enqueue_class_edit(class, replacement, Box::new(respond));
        }
        Err(error) => responder.send(Err(error.into())),
    }
}

#[cfg(test)]
mod tests {
    use reticent_model::Label;
    use reticent_protocol::Round;
    use serde_json::json;

    use super::*;
    use crate::api::status::build_status;
    use crate::host::LabelSpan;
    use crate::site::{CONFIG_FILE, Site};

    #[test]
    fn large_request_is_applied_in_batches_and_resumed_after_crash() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(CONFIG_FILE), "").unwrap();
        let fleet = Site::open(directory.path()).unwrap().open_fleet(None).unwrap();
        let count_labels = |host: &mut Host| build_status(&host.view()).status.labelled_rounds;

        let mut host = Host::open(&fleet).unwrap();
        let request = serde_json::from_value(json!({ "label": "idle", "last": "1d" })).unwrap();
        let (responder, mut reply) = Responder::channel();
        host.execute(Command::Label(vec![request]), responder);
        host.apply_queued_labels();
        host.commit().unwrap();
        assert_eq!(count_labels(&mut host), 2_000);
        assert!(reply.try_recv().is_err(), "the response must wait for the last batch");
        host.apply_queued_labels();
        drop(host);

        let mut host = Host::open(&fleet).unwrap();
        assert_eq!(count_labels(&mut host), 2_000);
        while host.has_queued_labels() {
            host.apply_queued_labels();
        }
        assert_eq!(count_labels(&mut host), 86_400);
        assert_eq!(host.metadata().classes, ["idle".into()]);
    }

    #[test]
    fn class_edit_is_applied_in_batches_and_resumed_after_crash() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(CONFIG_FILE), "").unwrap();
        let fleet = Site::open(directory.path()).unwrap().open_fleet(None).unwrap();
        let drain_queue = |host: &mut Host| {
            while host.has_queued_labels() {
                host.apply_queued_labels();
            }
        };
        let count_labels = |host: &Host, class: &str| {
            let scanned = host.store().scan_labels(&class.into(), Default::default(), 20_000);
            scanned.into_iter().filter(|(_, is_match)| *is_match).count()
        };

        let mut host = Host::open(&fleet).unwrap();
        for (class, rounds) in [("idle", 0..11_000), ("bussy", 11_000..16_000)] {
            let (rounds, label) =
                (Round(rounds.start)..Round(rounds.end), Label::Class(class.into()));
            let spans = vec![LabelSpan { rounds, label: Some(label) }];
            host.enqueue_labels(spans, &[class.into()], Box::new(drop));
        }
        drain_queue(&mut host);
        host.enqueue_class_edit("bussy".into(), Some("busy".into()), Box::new(drop));
        for expected_count in [0, 2_000] {
            host.apply_queued_labels();
            assert_eq!(count_labels(&host, "busy"), expected_count);
        }
        host.commit().unwrap();
        drop(host);

        let mut host = Host::open(&fleet).unwrap();
        drain_queue(&mut host);
        assert_eq!(["idle", "busy"].map(|class| count_labels(&host, class)), [11_000, 5_000]);
        assert_eq!(host.metadata().classes, ["idle".into(), "busy".into()]);
    }
}
