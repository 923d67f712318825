//! `device-agent bench`: times the uncertainty methods on this board.
//!
//! Each figure is the minimum over many short, interleaved bursts, so that other load on the
//! machine affects all methods equally.

use std::{
    hint::black_box,
    iter::zip,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ndarray::Array2;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;
use reticent_nn::{Activation, Dense, InstructionSet, Method, Network, Predictor, Scratch};
use serde::Serialize;

use super::dropout_options::DropoutOptions;

const SHAPES: [(&str, &[usize]); 3] =
    [("T", &[16, 32, 16, 6]), ("S", &[112, 64, 32, 10]), ("M", &[250, 512, 512, 512, 512, 250])];
const ACTIVATIONS: [(&str, Activation); 2] =
    [("relu", Activation::Relu), ("tanh", Activation::Tanh)];
const DROPOUT_RATE: f32 = 0.1;
const SAMPLE_COUNT: NonZeroUsize = NonZeroUsize::new(50).expect("50 is not zero");
const MIN_BURST_DURATION: Duration = Duration::from_micros(700);
const MIN_BURST_COUNT: usize = 3;

/// Time the uncertainty methods on this board, on one thread
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent bench
  device-agent bench --json
  device-agent bench --model model.onnx --input 0.3,-1.2,0.8")]
pub struct Args {
    /// Print a list of {"shape", "activation", "method", "micros"}
    #[arg(long)]
    json: bool,
    /// The number of inputs per call. Above 1, only `diagonal` is timed
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "model", value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// The SIMD instruction set, such as avx2 or sse4.2 [default: the fastest]
    #[arg(long, value_name = "NAME", value_parser = parse_instruction_set)]
    instructions: Option<InstructionSet>,
    /// The measurement time per network
    #[arg(long, value_name = "S", default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Time this ONNX model instead of the built-in networks
    #[arg(long, value_name = "MODEL.onnx")]
    model: Option<PathBuf>,
    /// The input row for --model. The time of `correlated` depends on it [default: random]
    #[arg(
        long,
        value_name = "X[,X...]",
        requires = "model",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    input: Vec<f32>,
    #[command(flatten)]
    dropout: DropoutOptions,
}

#[derive(Serialize)]
struct Timing {
    shape: &'static str,
    activation: &'static str,
    method: &'static str,
    micros: f64,
}

/// One call of a method.
struct Case<'a> {
    method: &'static str,
    call: Box<dyn FnMut(&mut Scratch) + 'a>,
}

impl<'a> Case<'a> {
    fn new(method: &'static str, call: impl FnMut(&mut Scratch) + 'a) -> Self {
        Self { method, call: Box::new(call) }
    }

    fn time_burst(&mut self, call_count: u32, scratch: &mut Scratch) -> Duration {
        // An untimed call loads the weights into the cache.
        (self.call)(scratch);
        let start = Instant::now();
        (0..call_count).for_each(|_| (self.call)(scratch));
        start.elapsed()
    }
}

/// Prints the microseconds per call of each method on each network.
pub fn run(args: Args) -> Result<()> {
    let instruction_set = args.instructions.unwrap_or_else(InstructionSet::detect);
    eprintln!("timing batches of {} with {instruction_set} instructions", args.batch);
    let timings = match &args.model {
        Some(path) => {
            time_model(&args, path, instruction_set).with_context(|| path.display().to_string())?
        }
        None => time_builtin_networks(&args, instruction_set)?,
    };
    let report =
        if args.json { serde_json::to_string_pretty(&timings)? } else { format_table(&timings) };
    println!("{report}");
    Ok(())
}

fn time_builtin_networks(args: &Args, instruction_set: InstructionSet) -> Result<Vec<Timing>> {
    let mut timings = Vec::new();
    for (shape, widths) in SHAPES {
        let inputs = generate_gaussian((args.batch.into(), widths[0]), 0).into_flat().to_vec();
        for (activation, function) in ACTIVATIONS {
            let build_network = |function| {
                Network::with_instruction_set(&generate_layers(widths, function), instruction_set)
            };
            let exact = build_network(function)?;
            let piecewise =
                (function == Activation::Tanh).then(|| build_network(Activation::TanhPieces));
            let piecewise = piecewise.transpose()?;
            let cases = build_cases(&exact, piecewise.as_ref(), &inputs);
            timings.extend(run_benchmarks(cases, shape, activation, args.seconds));
        }
    }
    Ok(timings)
}

fn time_model(args: &Args, path: &Path, instruction_set: InstructionSet) -> Result<Vec<Timing>> {
    let model = args.dropout.load_model(path)?;
    let mut plain_model = model.clone();
    plain_model.set_dropout(&[0.0])?;
    let mut cases = Vec::new();
    for (name, model, method) in [
        ("plain", &plain_model, Method::Diagonal),
        ("diagonal", &model, Method::Diagonal),
        ("correlated", &model, Method::Correlated),
        ("mc", &model, Method::MonteCarlo { samples: SAMPLE_COUNT, seed: 0 }),
    ] {
        let mut predictor = Predictor::with_instruction_set(model, method, instruction_set)?;
        let expected = predictor.input_count();
        let input = match args.input.len() {
            0 => generate_gaussian((1, expected), 0).into_flat().to_vec(),
            _ => args.input.clone(),
        };
        ensure!(input.len() == expected, "--input has {} values; expected {expected}", input.len());
        cases.push(Case::new(name, move |_| _ = black_box(predictor.predict(&input))));
    }
    Ok(run_benchmarks(cases, "model", "", args.seconds))
}

/// `diagonal` is ApDeepSense as published, so it uses the `piecewise` tanh. The others are exact.
fn build_cases<'a>(
    exact: &'a Network,
    piecewise: Option<&'a Network>,
    inputs: &'a [f32],
) -> Vec<Case<'a>> {
    let is_single_row = inputs.len() == exact.input_count();
    let build_diagonal_case = |method, network: &'a Network| {
        if is_single_row {
            Case::new(method, move |scratch| {
                _ = black_box(network.predict_diagonal(inputs, scratch))
            })
        } else {
            Case::new(method, move |scratch| {
                network.predict_diagonal_batch(inputs, scratch, |row| _ = black_box(row))
            })
        }
    };
    let mut cases = vec![build_diagonal_case("diagonal", piecewise.unwrap_or(exact))];
    if piecewise.is_some() {
        cases.push(build_diagonal_case("diagonal-exact", exact));
    }
    if is_single_row {
        cases.push(Case::new("correlated", |scratch| {
            _ = black_box(exact.predict_correlated(inputs, scratch))
        }));
        cases.push(Case::new("mc", |scratch| {
            black_box(exact.predict_monte_carlo(inputs, SAMPLE_COUNT, &mut create_rng(0), scratch));
        }));
    }
    cases
}

/// Measures the time per call of each case in its fastest burst, for about `duration` in total.
fn run_benchmarks(
    mut cases: Vec<Case>,
    shape: &'static str,
    activation: &'static str,
    duration: Duration,
) -> Vec<Timing> {
    let scratch = &mut Scratch::default();
    let mut call_counts = vec![1; cases.len()];
    for (case, count) in zip(&mut cases, &mut call_counts) {
        while case.time_burst(*count, scratch).min(case.time_burst(*count, scratch))
            < MIN_BURST_DURATION
        {
            *count *= 2;
        }
    }
    let mut min_seconds = vec![f64::INFINITY; cases.len()];
    let (start, mut burst_count) = (Instant::now(), 0);
    while burst_count < MIN_BURST_COUNT || start.elapsed() < duration {
        for ((case, &count), seconds) in zip(zip(&mut cases, &call_counts), &mut min_seconds) {
            *seconds =
                seconds.min(case.time_burst(count, scratch).as_secs_f64() / f64::from(count));
        }
        burst_count += 1;
    }
    let to_timing = |(Case { method, .. }, seconds): (Case, f64)| Timing {
        shape,
        activation,
        method,
        micros: (seconds * 1e9).round() / 1e3,
    };
    zip(cases, min_seconds).map(to_timing).collect()
}

/// Generates layers with He or LeCun initialisation, and dropout before each.
fn generate_layers(widths: &[usize], hidden_activation: Activation) -> Vec<Dense> {
    let gain = if hidden_activation == Activation::Relu { 2.0 } else { 1.0 };
    let generate_layer = |(index, &[input_count, output_count]): (usize, &[usize; 2])| Dense {
        weights: generate_gaussian((input_count, output_count), 2 * index + 1)
            * (gain / input_count as f32).sqrt(),
        bias: generate_gaussian((1, output_count), 2 * index + 2).into_flat() * 0.1,
        dropout: DROPOUT_RATE,
        activation: if index + 2 < widths.len() { hidden_activation } else { Activation::Identity },
    };
    widths.array_windows().enumerate().map(generate_layer).collect()
}

fn generate_gaussian(shape: (usize, usize), seed: usize) -> Array2<f32> {
    let mut rng = create_rng(seed);
    Array2::from_shape_simple_fn(shape, || rng.sample(StandardNormal))
}

fn create_rng(seed: usize) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(seed as u64)
}

fn format_table(timings: &[Timing]) -> String {
    let mut table = String::from("shape  activation  method          microseconds");
    for Timing { shape, activation, method, micros } in timings {
        table += &format!("\n{shape:<7}{activation:<12}{method:<16}{micros:>12.3}");
    }
    table
}

fn parse_instruction_set(name: &str) -> Result<InstructionSet> {
    let supported = InstructionSet::detect_all();
    let names = Vec::from_iter(supported.iter().map(ToString::to_string));
    let index = names.iter().position(|supported_name| supported_name == name);
    index
        .map(|index| supported[index])
        .with_context(|| format!("this processor supports {}", names.join(", ")))
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
