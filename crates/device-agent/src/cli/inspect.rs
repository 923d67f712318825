//! `device-agent inspect`: lists the tensors of an ONNX model, and the dropout found in it.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use reticent_nn::{Method, Model, Predictor, TensorInfo};
use reticent_service::exit::ignore_broken_pipe;

/// List the tensors of an ONNX model with their shapes and any dropout
#[derive(clap::Args)]
#[command(after_help = "Examples:
  device-agent inspect model.onnx
  device-agent infer model.onnx inputs.csv --dropout-at relu_1=0.2   Use a listed name")]
pub struct Args {
    /// A model exported from PyTorch, Keras or scikit-learn
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let load_model = || {
        let model = Model::read_onnx(&args.model)?;
        let predictor = Predictor::new(&model, Method::Correlated)?;
        anyhow::Ok((model, predictor))
    };
    let (model, predictor) = load_model().with_context(|| args.model.display().to_string())?;
    ignore_broken_pipe(print_report(&model, &predictor))
}

fn print_report(model: &Model, predictor: &Predictor) -> Result<()> {
    let format_row = |tensor: TensorInfo| {
        let notes = [format_dropout(&tensor), tensor.is_output.then(|| "output".into())];
        let notes = Vec::from_iter(notes.into_iter().flatten()).join(", ");
        // A name comes from the file, and may contain terminal control characters.
        let name = tensor.name.escape_debug().to_string();
        [name, tensor.operator.into(), format!("{:?}", tensor.shape), notes]
    };
    let header = ["tensor", "operator", "shape", "notes"].map(String::from);
    let rows = Vec::from_iter([header].into_iter().chain(model.iter_tensors().map(format_row)));
    let [name_width, operator_width, shape_width] = [0, 1, 2]
        .map(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max).min(80));
    let mut output = io::stdout().lock();
    for [name, operator, shape, notes] in &rows {
        let line = format!(
            "{name:name_width$}  {operator:operator_width$}  {shape:shape_width$}  {notes}"
        );
        writeln!(output, "{}", line.trim_end())?;
    }
    writeln!(output, "\ninput values per row: {}", predictor.input_count())?;
    writeln!(output, "output values per row: {}", predictor.output_count())?;
    for name in model.omitted_outputs() {
        writeln!(output, "{}", format_omitted_output(name))?;
    }
    if !model.has_dropout() {
        writeln!(output, "no dropout found; place it with `infer --dropout-at TENSOR=P`")?;
    }
    if let Some(reason) = predictor.sampling_reason() {
        writeln!(output, "the default method samples, because {reason}")?;
    }
    Ok(())
}

/// Describes the dropout on `tensor`, if it has any.
pub fn format_dropout(tensor: &TensorInfo) -> Option<String> {
    let dropout = tensor.dropout?;
    Some(if dropout.mask_shape == tensor.shape {
        format!("dropout {}", dropout.rate)
    } else {
        format!("dropout {} with mask shape {:?}", dropout.rate, dropout.mask_shape)
    })
}

pub fn format_omitted_output(name: &str) -> String {
    format!("output {name:?} is omitted: a class label has no mean or sd")
}
