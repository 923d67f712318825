//! Writes the seeds of the targets `uplink`, `downlink` and `weight_update`, in the current protocol.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use reticent_fusion::{Action, MemoryArchive};
use reticent_fuzz::{DEVICE_NAME, MODEL, START_TIME, append_message, create_edge, create_fusion};
use reticent_model::WeightUpdate;
use reticent_protocol::{Round, encode};

fn write_seed(target: &str, name: &str, bytes: &[u8]) -> io::Result<()> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
    fs::create_dir_all(&directory)?;
    fs::write(directory.join(name), bytes)
}

/// Connects a device to a coordinator for 40 rounds, and records both directions.
fn record_session() -> io::Result<()> {
    let (mut edge, mut fusion) = (create_edge(), create_fusion());
    let mut archive = MemoryArchive::new(1_000);
    let (mut uplink, mut downlink) = (Vec::new(), Vec::new());
    for second in 0..40 {
        let now = START_TIME + Duration::from_secs(second.into());
        let slice = [f32::from(second / 3 % 5), f32::from(second).sin()];
        let event = match second {
            0 => reticent_edge::Event::Connected,
            _ => reticent_edge::Event::Slice(Round(now.as_secs() - 1), &slice),
        };
        let mut messages = edge.handle(now, event);
        while let Some(message) = messages.pop() {
            append_message(&mut uplink, second, &message);
            let event = reticent_fusion::Event::Message(&DEVICE_NAME, &message);
            for action in fusion.handle(now, event, &mut archive) {
                if let Action::Send(_, reply) = action {
                    append_message(&mut downlink, second, &reply);
                    messages.extend(edge.handle(now, reticent_edge::Event::Message(&reply)));
                }
            }
        }
    }
    write_seed("uplink", "session", &uplink)?;
    write_seed("downlink", "session", &downlink)
}

fn main() -> io::Result<()> {
    let branch = &MODEL.members[0].branch;
    let mut changed = branch.clone();
    changed.layers[0].weights *= 1.1;
    for (name, (update, _)) in [
        ("exact", WeightUpdate::encode_exact(branch)),
        ("quantised", WeightUpdate::encode_quantised(None, branch)),
        ("difference", WeightUpdate::encode_quantised(Some(branch), &changed)),
    ] {
        write_seed("weight_update", name, &encode(&update))?;
    }
    write_seed("weight_update", "branch", &encode(branch))?;
    record_session()
}
