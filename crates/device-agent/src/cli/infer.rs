//! `device-agent infer`: the mean and standard deviation of an ONNX model's outputs, per input row.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufWriter, Read, Write},
    iter::zip,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use reticent_nn::{Moments, Predictor};
use reticent_service::exit::ignore_broken_pipe;
use reticent_signal::{NumberReader, NumberRow, TextOptions};

use super::dropout_options::DropoutOptions;

/// Print the mean and standard deviation that dropout gives each output of an ONNX network
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent infer model.onnx inputs.csv
  device-agent infer model.onnx inputs.csv --dropout 0.1 --method mc --samples 1000
  device-agent infer model.onnx inputs.csv --dropout-at relu_1=0.2:channels")]
pub struct Args {
    /// A model exported from PyTorch, Keras or scikit-learn
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
    /// A row for each input, with or without a header; standard input if left out or `-`
    #[arg(value_name = "INPUTS.csv")]
    inputs: Option<PathBuf>,
    #[command(flatten)]
    dropout: DropoutOptions,
    /// How the standard deviation is computed
    #[arg(long, value_enum, default_value_t)]
    method: Method,
    /// The number of passes per row, with `--method mc`
    #[arg(long, value_name = "N", default_value = "50")]
    samples: NonZeroUsize,
    /// The seed of the dropout masks, with `--method mc`
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Replace tanh with ApDeepSense's seven linear pieces
    #[arg(long)]
    tanh_pieces: bool,
    #[command(flatten, next_help_heading = "Input format")]
    text: TextOptions,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Method {
    /// Moment propagation with correlations between units. Samples where that is unreliable
    #[default]
    Correlated,
    /// ApDeepSense: the fastest, but it underestimates the variance of trained networks
    Diagonal,
    /// Monte Carlo dropout
    Mc,
}

/// Prints `row,output,mean,sd` for every row of the inputs, as they arrive.
pub fn run(args: Args) -> Result<()> {
    let mut predictor = load_predictor(&args).with_context(|| args.model.display().to_string())?;
    let path = args.inputs.as_deref().filter(|&path| path != Path::new("-"));
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let input: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).context(name.clone())?),
        None => Box::new(io::stdin().lock()),
    };
    ignore_broken_pipe(write_moments(&mut predictor, input, &name, &args.text))
}

fn load_predictor(args: &Args) -> Result<Predictor> {
    let mut model = args.dropout.load_model(&args.model)?;
    if args.tanh_pieces {
        model.use_tanh_pieces();
    }
    let method = match args.method {
        Method::Correlated => reticent_nn::Method::Correlated,
        Method::Diagonal => reticent_nn::Method::Diagonal,
        Method::Mc => reticent_nn::Method::MonteCarlo { samples: args.samples, seed: args.seed },
    };
    Ok(Predictor::new(&model, method)?)
}

/// Writes the moments of each row of `input`, which is called `name` in messages.
fn write_moments(
    predictor: &mut Predictor,
    input: impl Read,
    name: &str,
    options: &TextOptions,
) -> Result<()> {
    let input_count = predictor.input_count();
    let context = || name.to_owned();
    let output = RefCell::new(BufWriter::with_capacity(1 << 16, io::stdout().lock()));
    let mut reader =
        NumberReader::new(FlushingReader { input, output: &output }, options, input_count)
            .with_context(context)?;
    writeln!(output.borrow_mut(), "row,output,mean,sd")?;
    let (mut row_count, mut inputs) = (0_u64, vec![0.0; input_count]);
    let mut sampled_count = 0_u64;
    while let Some(row) = reader.next_row().with_context(context)? {
        let moments = predict_row(predictor, row, &mut inputs).with_context(context)?;
        for (index, (mean, variance)) in zip(moments.mean, moments.variance).enumerate() {
            // `Debug` switches to an exponent where `Display` would print dozens of zeros.
            writeln!(output.borrow_mut(), "{row_count},{index},{mean:?},{:?}", variance.sqrt())?;
        }
        if let Some(reason) = predictor.sampling_reason() {
            if sampled_count == 0 {
                eprintln!("row {row_count}: using Monte Carlo sampling, because {reason}");
            }
            sampled_count += 1;
        }
        row_count += 1;
    }
    if sampled_count > 0 {
        eprintln!("{sampled_count} of {row_count} rows were computed by Monte Carlo sampling");
    }
    let summary = reader.build_summary();
    if !summary.is_empty() {
        eprintln!("{summary}");
    }
    ensure!(row_count > 0, "{name}: there are no rows");
    Ok(output.borrow_mut().flush()?)
}

/// Validates `row`, copies it to `inputs`, and returns its moments.
fn predict_row<'p>(
    predictor: &'p mut Predictor,
    row: NumberRow,
    inputs: &mut [f32],
) -> Result<Moments<'p>> {
    let (line, found, expected) = (row.line, row.values.len(), inputs.len());
    ensure!(
        found == expected,
        "line {line}: the row has {found} values, but the model takes {expected}"
    );
    for (column, (input, &value)) in (1..).zip(zip(&mut *inputs, row.values)) {
        ensure!(!value.is_nan(), "line {line}, column {column}: the value is missing");
        *input = value as f32;
    }
    let moments = predictor.predict(inputs);
    let is_finite = moments.mean.iter().chain(moments.variance).all(|value| value.is_finite());
    ensure!(is_finite, "line {line}: these values overflow the model's 32-bit arithmetic");
    Ok(moments)
}

/// Flushes `output` before each read of `input`. The results for a file are so written in large
/// blocks, and those for a slow pipe row by row.
struct FlushingReader<'a, R, W> {
    input: R,
    output: &'a RefCell<W>,
}

impl<R: Read, W: Write> Read for FlushingReader<'_, R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // After a failed flush the data stays buffered, so the next write reports the error.
        _ = self.output.borrow_mut().flush();
        self.input.read(buffer)
    }
}
