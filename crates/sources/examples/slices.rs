//! Runs one source, and prints one slice per second with its number of readings. The arguments are
//! the keys of a `[[source]]` table:
//!
//! ```text
//! cargo run --example slices -- 'stdin = true' 'fields = ["x"]' 'features = ["mean", "sd"]'
//! ```

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reticent_sources::Sources;
use tokio::time::{Instant, timeout_at};

const PERIOD: Duration = Duration::from_secs(1);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let settings = toml::from_str(&std::env::args().skip(1).collect::<Vec<_>>().join("\n"))?;
    let start = Instant::now();
    let clock = Arc::new(move || start.elapsed());
    let mut sources = Sources::start(&[settings], Path::new("."), PERIOD, clock)?;
    println!("{}", sources.feature_names().join(", "));
    for round in 0.. {
        let (end, mut reading_count) = (start + PERIOD * (round + 1), 0);
        let has_ended = loop {
            match timeout_at(end, sources.next_reading()).await {
                Ok(Some(_)) => reading_count += 1,
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        println!("{reading_count} readings: {:?}", sources.close_round(round.into()));
        if has_ended {
            break;
        }
    }
    println!("discarded: {:?}", sources.count_discards());
    Ok(())
}
