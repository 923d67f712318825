//! `coordinator compare`: replays one recording under many policies, and writes the results.

mod report;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use reticent_fusion::{Policy, PolicyComponent};
use reticent_lab::comparison::{self, Variant};
use serde_json::json;

use self::report::{
    KILOBITS_PER_SECOND, RadioCost, RadioModel, format_advice, format_measured_table,
};
use super::device_values::format_device_values;
use super::options::{SimulationArgs, create_progress_bar, load_recording};
use super::plot;
use super::summary::format_baselines;

/// Run every policy over budgets and seeds, and recommend settings for this recording
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator compare --data site.csv --out results
  coordinator compare --data site.csv --study parts --seeds 5")]
pub struct Args {
    /// The directory for comparison.md, comparison.json and comparison.svg
    #[arg(long, value_name = "DIR", default_value = "comparison")]
    out: PathBuf,

    /// What to compare
    #[arg(long, value_enum, default_value_t = Study::Policies)]
    study: Study,

    /// The budgets at which every policy is run
    #[arg(
        long,
        value_name = "F",
        value_delimiter = ',',
        default_value = "0.05,0.1,0.2,0.5",
        conflicts_with = "budget"
    )]
    budgets: Vec<f32>,

    /// The parts that are disabled in turn, with --study parts
    #[arg(long, value_name = "PART", value_delimiter = ',', default_values_t = Policy::Adaptive.components(), hide_default_value = true, hide_short_help = true)]
    parts: Vec<PolicyComponent>,

    /// The number of seeds that each result is the mean of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=1_000))]
    seeds: u64,

    /// The assumed power of a radio while it sends
    #[arg(long, value_name = "WATTS", default_value_t = 0.8)]
    send_power: f64,

    /// The assumed power of a radio while it receives
    #[arg(long, value_name = "WATTS", default_value_t = 0.3)]
    receive_power: f64,

    #[command(flatten)]
    simulation: SimulationArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Study {
    /// Every policy at every budget
    Policies,
    /// The default policy against shared-random, passive, frozen and send-on-delta
    Rivals,
    /// The default policy without each of its parts
    Parts,
    /// The active-sampling paper's methods, with and without balance
    Paper,
}

pub fn run(args: Args) -> Result<()> {
    let base = args.simulation.build_config()?;
    let table = load_recording(&args.simulation.input)?.table;
    let variants = match args.study {
        Study::Policies => Variant::list_policies(
            &base.sampling,
            &args.simulation.budget.map_or(args.budgets.clone(), |budget| vec![budget]),
        ),
        Study::Rivals => Variant::list_baselines(&base.sampling),
        Study::Parts => Variant::list_ablations(&base.sampling, args.parts.clone()),
        Study::Paper => Variant::list_paper_variants(&base.sampling),
    };
    let format_write_error = || format!("cannot write to {}", args.out.display());
    fs::create_dir_all(&args.out).with_context(format_write_error)?;
    let bar =
        create_progress_bar(variants.len() as u64 * args.seeds, "runs")?.with_prefix("comparing");
    bar.tick();
    let trials = comparison::run_trials(&table, &base, variants, args.seeds, || bar.inc(1))?;
    drop(bar);

    let recommended =
        comparison::recommend_trial(&trials).filter(|_| args.study == Study::Policies);
    let radio = RadioModel { send_watts: args.send_power, receive_watts: args.receive_power };
    let mut text = format!(
        "Means of {} seeds.\n\n{}\n\n{}\n",
        args.seeds,
        format_measured_table(&trials),
        radio.format_table(&trials)
    );
    if let Some(trial) = recommended.or(trials.first()) {
        text += &format!(
            "\nFirst seed of {}:\n\n{}",
            trial.variant.name,
            format_baselines(&trial.runs[0])
        );
        text += &format!("\n{}\n", format_device_values(&trial.runs[0]));
    }
    text.extend(recommended.map(format_advice));
    let radio_costs = Vec::from_iter(trials.iter().map(|trial| {
        let links = KILOBITS_PER_SECOND.map(|kbps| {
            let RadioCost { seconds, joules } = radio.compute_cost(trial, kbps);
            json!({ "kbps": kbps, "seconds": seconds, "joules": joules })
        });
        json!({ "name": trial.variant.name, "budget": trial.runs[0].budget, "links": links })
    }));
    let json = json!({
        "trials": trials,
        "advice": recommended.map(|trial| json!({ "policy": trial.policy(), "budget": trial.runs[0].budget, "tolerance": trial.variant.sampling.tolerance })),
        "modelled_radio": { "send_watts": args.send_power, "receive_watts": args.receive_power, "trials": radio_costs },
    });
    for (extension, content) in
        [("md", &text), ("json", &format!("{json:#}\n")), ("svg", &plot::render_svg(&trials)?)]
    {
        fs::write(args.out.join("comparison").with_extension(extension), content)
            .with_context(format_write_error)?;
    }
    print!("{text}");
    eprintln!("Wrote comparison.md, comparison.json and comparison.svg to {}", args.out.display());
    Ok(())
}
