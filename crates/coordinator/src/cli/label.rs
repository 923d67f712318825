//! `coordinator label`: labels a moment, a time span, or every row of a file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::tz::TimeZone;
use reticent_signal::{
    ColumnOptions, HumanDuration, LabelFile, LabelSpan, SpanLabel, TextOptions, TimeOptions,
};
use serde_json::{Value, json};

use super::fleet_option::FleetOption;
use crate::api::{Client, LabelRequest, MAX_LABEL_ENTRIES, MAX_LABEL_ROUNDS, TargetValues};
use crate::site::{Fleet, Site};

/// Label a moment or a time span with its class or target values
#[derive(Debug, clap::Args)]
#[command(
    after_help = "A time with no offset is in this machine's zone. With no time, the label is for the current round.

Examples:
  coordinator label site occupied --last 10m
  coordinator label site empty --from 12:00 --to 13:30
  coordinator label site co=2.6 nox=166 --at '2026-03-10 18:00'
  coordinator label site --clear --last 10m
  coordinator label site --file labels.csv"
)]
pub struct Args {
    /// The coordinator's directory
    dir: PathBuf,

    /// A class, a number, or TARGET=NUMBER for each of several targets
    #[arg(value_name = "LABEL", required_unless_present_any = ["file", "clear"], allow_negative_numbers = true)]
    label_words: Vec<String>,

    /// Delete the labels of the span instead of setting them
    #[arg(long, conflicts_with_all = ["label_words", "file"])]
    clear: bool,

    /// The time of a single round
    #[arg(long, value_name = "TIME", conflicts_with_all = ["from", "to", "last"])]
    at: Option<String>,

    /// The start of the span
    #[arg(long, value_name = "TIME", conflicts_with = "last")]
    from: Option<String>,

    /// The end of the span [default: now]
    #[arg(long, value_name = "TIME")]
    to: Option<String>,

    /// The duration of the span, such as 10m
    #[arg(long, value_name = "DURATION")]
    last: Option<HumanDuration>,

    /// A table with the columns `time`, or `from` and `to`, and `label` or the targets
    #[arg(long, value_name = "FILE", conflicts_with_all = ["label_words", "at", "from", "to", "last"])]
    file: Option<PathBuf>,

    #[command(flatten)]
    fleet: FleetOption,

    #[command(flatten)]
    file_options: FileOptions,
}

#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Label file")]
struct FileOptions {
    #[command(flatten)]
    columns: ColumnOptions,
    #[command(flatten)]
    time: TimeOptions,
    #[command(flatten)]
    text: TextOptions,
}

pub fn run(args: Args) -> Result<()> {
    let site = Site::open(&args.dir)?;
    let fleet = site.open_fleet(args.fleet.name.as_ref())?;
    if let Some(path) = &args.file {
        return store_file(&site, &fleet, path, &args.file_options);
    }
    ensure!(
        args.file_options == FileOptions::default(),
        "these options describe a label file: give --file FILE too"
    );
    let [at, from, to] = [args.at, args.from, args.to].map(|time| time.map(Value::from));
    let mut client = Client::connect(&site)?;
    if args.clear {
        let request =
            LabelRequest { clear: true, at, from, to, last: args.last, ..LabelRequest::default() };
        let summary = client.store_labels(fleet.name(), vec![request])?.summary;
        println!("Cleared {} labels in {} rounds.", summary.cleared, summary.rounds);
        return Ok(());
    }
    let label = LabelRequest::from_words(&args.label_words, &fleet.config.targets)?;
    let request = LabelRequest { at, from, to, last: args.last, ..label };
    println!("{}", client.store_labels(fleet.name(), vec![request])?);
    Ok(())
}

/// Stores the labels in `path`, in as few requests as their limits allow.
fn store_file(site: &Site, fleet: &Fleet, path: &Path, options: &FileOptions) -> Result<()> {
    let FileOptions { columns, time, text } = options;
    let file = LabelFile::read(
        path,
        Some(&fleet.config.targets),
        columns,
        time,
        text,
        &TimeZone::system(),
    )?;
    eprintln!("{}", file.summary);
    let (path, period) = (path.display(), fleet.plan.timing.period);
    ensure!(file.is_dated, "{path}: its times have no date; expected dates or Unix times");
    for span in &file.spans {
        let (line, round_count) = (span.line, count_rounds(span, period));
        ensure!(
            round_count <= MAX_LABEL_ROUNDS,
            "{path}, line {line}: the span has {round_count} rounds; expected at most {MAX_LABEL_ROUNDS}. Split it"
        );
    }
    let (mut client, mut remaining) = (Client::connect(site)?, &file.spans[..]);
    while !remaining.is_empty() {
        let totals = remaining.iter().take(MAX_LABEL_ENTRIES).scan(0, |total, span| {
            *total += count_rounds(span, period);
            (*total <= MAX_LABEL_ROUNDS).then_some(())
        });
        let (batch, rest) = remaining.split_at(totals.count());
        let requests = batch.iter().map(|span| build_request(span, &file.targets)).collect();
        let context = || format!("{path}: no label from line {} onward was stored", batch[0].line);
        println!("{}", client.store_labels(fleet.name(), requests).with_context(context)?);
        remaining = rest;
    }
    Ok(())
}

/// Returns an upper bound on the number of rounds that `span` labels.
fn count_rounds(span: &LabelSpan, period: Duration) -> u64 {
    span.end.duration_since(span.start).unsigned_abs().div_duration_f64(period).ceil().max(1.0)
        as u64
}

fn build_request(span: &LabelSpan, targets: &[String]) -> LabelRequest {
    let request = LabelRequest {
        from: Some(json!(span.start)),
        to: Some(json!(span.end)),
        ..LabelRequest::default()
    };
    match &span.label {
        SpanLabel::Class(class) => LabelRequest { label: Some(json!(class)), ..request },
        SpanLabel::Targets(values) => {
            let named = targets.iter().cloned().zip(values.iter().copied());
            let target = TargetValues::Named(named.filter(|(_, value)| !value.is_nan()).collect());
            LabelRequest { target: Some(target), ..request }
        }
    }
}
