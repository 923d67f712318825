//! Measures what `compare` cannot: alarms, withheld classes, and the choice of labels.
//!
//! `rare_study STUDY TABLE [SEEDS]` prints a Markdown table. `docs/benchmarks.md` has the method.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use reticent_fusion::{Policy, Prediction, Sampling};
use reticent_lab::{
    LabelSchedule, Report, Scenario, SimulatedDevices, SimulationConfig, SpanSelection,
    compute_auroc,
};
use reticent_signal::{Outcomes, Split, Table, TableOptions};

/// An alarm's fraction of the stream, and the rounds in each of its runs.
const ALARM_FRACTION: f64 = 0.005;
const RUN_ROUNDS: usize = 4;
/// The rounds by which a detection may be later than under `passive`.
const MAX_DETECTION_DELAY: usize = 2;
const SPAN_COUNT: u64 = 20;

type Class = Option<Arc<str>>;
/// Computes the metrics of one class and one seed.
type Study = fn(&Table, &Arc<str>, u64) -> Result<Vec<f64>>;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [study, path, seeds @ ..] = &arguments[..] else {
        bail!("usage: rare_study STUDY TABLE [SEEDS]")
    };
    let (table, _) = Table::read(path.as_ref(), &TableOptions::default())?;
    let seeds = seeds.first().map_or(Ok(5), |seeds| seeds.parse())?;
    let classes = Vec::from_iter(BTreeSet::from_iter(labels(&table).iter().flatten().cloned()));
    let rows = |header: &str, study: Study| {
        let row = |class: &Arc<str>| {
            Ok((class.to_string(), average_seeds(seeds, |seed| study(&table, class, seed))?))
        };
        classes.par_iter().map(row).collect::<Result<_>>().map(|rows| print(header, rows))
    };
    match study.as_str() {
        "alarms" => rows(
            "Alarm | Runs | Noticed by passive | Of those, in time | False alarms | Passive's | Wait, rounds | Times fewer",
            alarms,
        ),
        "withheld" => {
            rows("Withheld | Test AUROC | Live AUROC | Marked unfamiliar | Others marked", withheld)
        }
        "spans" => {
            let row =
                (format!("{SPAN_COUNT} spans"), average_seeds(seeds, |seed| spans(&table, seed))?);
            print("Test accuracy | First model | Random | Wanted", vec![row]);
            Ok(())
        }
        _ => bail!("the studies are alarms, withheld and spans"),
    }
}

fn average_seeds(seeds: u64, run: impl Fn(u64) -> Result<Vec<f64>> + Sync) -> Result<Vec<f64>> {
    Ok(average_rows((0..seeds).into_par_iter().map(&run).collect::<Result<_>>()?))
}

fn average_rows(rows: Vec<Vec<f64>>) -> Vec<f64> {
    let mean = |column: usize| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64;
    (0..rows[0].len()).map(mean).collect()
}

fn print(header: &str, mut rows: Vec<(String, Vec<f64>)>) {
    if rows.len() > 1 {
        rows.push((
            "mean".to_owned(),
            average_rows(rows.iter().map(|row| row.1.clone()).collect()),
        ));
    }
    println!("| {header} |\n|---|{}", "--:|".repeat(rows[0].1.len()));
    for (name, metrics) in rows {
        let cells = Vec::from_iter(metrics.iter().map(|metric| format!("{metric:.3}")));
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn labels(table: &Table) -> &[Class] {
    if let Outcomes::Classification(labels) = &table.outcomes { labels } else { &[] }
}

fn list_rows(table: &Table, split: Split) -> Vec<usize> {
    (0..table.splits.len()).filter(|&row| table.splits[row] == split).collect()
}

fn run_simulation(table: &Table, config: SimulationConfig) -> Result<(Report, Vec<Prediction>)> {
    let scenario = Scenario::new(table, config)?;
    let mut devices = SimulatedDevices::new(&scenario);
    devices.predictions = Some(Vec::new());
    let report = scenario.replay(scenario.train_first_model(), &mut devices, |_, _| {})?;
    Ok((report, devices.predictions.unwrap_or_default()))
}

/// Removes `class` from the stream, except for a few short and evenly spaced runs.
fn subsampled(table: &Table, class: &Arc<str>, seed: u64) -> Table {
    let is_class = |row: &usize| labels(table)[*row].as_ref() == Some(class);
    let (own, others): (Vec<_>, Vec<_>) =
        list_rows(table, Split::Stream).into_iter().partition(is_class);
    let count = (ALARM_FRACTION * others.len() as f64 / RUN_ROUNDS as f64).round() as usize;
    let runs =
        Vec::from_iter(own.chunk_by(|a, b| a + 1 == *b).filter(|run| run.len() >= RUN_ROUNDS));
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let retained = BTreeSet::from_iter((0..count).flat_map(|part| {
        let run =
            runs[rng.random_range(part * runs.len() / count..(part + 1) * runs.len() / count)];
        run[rng.random_range(0..=run.len() - RUN_ROUNDS)..][..RUN_ROUNDS].to_vec()
    }));
    let mut subsampled = table.clone();
    own.iter()
        .filter(|row| !retained.contains(row))
        .for_each(|&row| subsampled.splits[row] = Split::Test);
    subsampled
}

fn alarms(table: &Table, class: &Arc<str>, seed: u64) -> Result<Vec<f64>> {
    let table = subsampled(table, class, seed);
    let run = |policy| {
        let sampling = Sampling { policy, ..Sampling::default() };
        run_simulation(
            &table,
            SimulationConfig {
                sampling,
                alarms: vec![class.to_string()],
                seed,
                ..SimulationConfig::default()
            },
        )
    };
    let ((report, adaptive), (baseline, passive)) = (run(Policy::Adaptive)?, run(Policy::Passive)?);
    let stream = list_rows(&table, Split::Stream);
    let rounds = Vec::from_iter(
        (0..stream.len()).filter(|&item| labels(&table)[stream[item]].as_ref() == Some(class)),
    );
    let first = |predictions: &[Prediction], run: &[usize]| {
        run.iter().position(|&item| predictions[item].alarm)
    };
    let detected = Vec::from_iter(
        rounds.chunks(RUN_ROUNDS).filter_map(|run| Some((run, first(&passive, run)?))),
    );
    let in_time = detected.iter().filter(|(run, passive_delay)| {
        first(&adaptive, run).is_some_and(|item| item <= passive_delay + MAX_DETECTION_DELAY)
    });
    Ok(vec![
        (rounds.len() / RUN_ROUNDS) as f64,
        detected.len() as f64,
        in_time.count() as f64,
        report.classes[class].events.false_alarms as f64,
        baseline.classes[class].events.false_alarms as f64,
        report.delay_seconds,
        report.raw_bytes as f64 / report.total_bytes() as f64,
    ])
}

/// Replays with `class` unlabelled, except in the test rows.
fn withheld(table: &Table, class: &Arc<str>, seed: u64) -> Result<Vec<f64>> {
    let is_class = |row: usize| labels(table)[row].as_ref() == Some(class);
    let is_hidden = |row: usize| is_class(row) && table.splits[row] != Split::Test;
    let visible_labels = labels(table)
        .iter()
        .enumerate()
        .map(|(row, item)| item.clone().filter(|_| !is_hidden(row)));
    let hidden =
        Table { outcomes: Outcomes::Classification(visible_labels.collect()), ..table.clone() };
    let (report, predictions) =
        run_simulation(&hidden, SimulationConfig { seed, ..SimulationConfig::default() })?;
    let stream = list_rows(table, Split::Stream);
    let live = Vec::from_iter(
        predictions.iter().map(|item| (item, is_class(stream[item.round.0 as usize]))),
    );
    let marked = |expected: bool| {
        let rounds = live.iter().filter(|round| round.1 == expected);
        rounds.clone().filter(|round| round.0.unfamiliar).count() as f64 / rounds.count() as f64
    };
    let live_auroc = compute_auroc(
        live.iter().map(|(prediction, is_class)| (prediction.novelty, *is_class)).collect(),
    );
    let aurocs = report
        .test_unfamiliar_auroc
        .zip(live_auroc)
        .context("the class lacks stream or test rows")?;
    Ok(vec![aurocs.0, aurocs.1, marked(true), marked(false)])
}

fn spans(table: &Table, seed: u64) -> Result<Vec<f64>> {
    let run = |spans| {
        let label_schedule = LabelSchedule { spans: Some(spans), ..LabelSchedule::default() };
        Scenario::new(
            table,
            SimulationConfig { label_schedule, seed, ..SimulationConfig::default() },
        )?
        .simulate()
    };
    let (random, expected) =
        (run(SpanSelection::Random(SPAN_COUNT))?, run(SpanSelection::Queried(SPAN_COUNT))?);
    Ok([random.first_test_accuracy, random.test_accuracy, expected.test_accuracy]
        .into_iter()
        .flatten()
        .collect())
}
