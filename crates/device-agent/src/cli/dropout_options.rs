//! The options that `infer` and `bench` share: where dropout is applied in an ONNX model.

use std::{iter::zip, path::Path, str::FromStr};

use anyhow::{Context, Result, bail};
use reticent_nn::{DropoutMask, Error, Model};

use super::inspect::{format_dropout, format_omitted_output};

#[derive(clap::Args)]
pub struct DropoutOptions {
    /// For a chain of dense layers, the dropout rate after every hidden layer, or one rate per
    /// layer input. Replaces the model's dropout; 0 removes it from any model
    #[arg(long, value_name = "P[,P...]", value_delimiter = ',')]
    dropout: Vec<f32>,
    /// Apply dropout to a tensor that `inspect` lists. Append `:channels` to drop whole channels,
    /// or `:axis=N` to name the channel axis. May be repeated
    #[arg(long, value_name = "TENSOR=P")]
    dropout_at: Vec<DropoutPlacement>,
}

#[derive(Clone)]
struct DropoutPlacement {
    tensor: String,
    rate: f32,
    mask: DropoutMask,
}

impl FromStr for DropoutPlacement {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // A tensor name may itself contain `:` and `=`.
        let (text, mask) = match (text.strip_suffix(":channels"), text.rsplit_once(":axis=")) {
            (Some(text), _) => (text, DropoutMask::Channels),
            (None, Some((text, axis))) => (text, DropoutMask::Axis(axis.parse()?)),
            (None, None) => (text, DropoutMask::Elements),
        };
        let expected = "expected TENSOR=P, TENSOR=P:channels or TENSOR=P:axis=N";
        let (tensor, rate) = text.rsplit_once('=').context(expected)?;
        Ok(Self { tensor: tensor.into(), rate: rate.parse().context(expected)?, mask })
    }
}

impl DropoutOptions {
    /// Reads the model at `path`, places its dropout, and reports the placement on standard error.
    pub fn load_model(&self, path: &Path) -> Result<Model> {
        let mut model = Model::read_onnx(path)?;
        for name in model.omitted_outputs() {
            eprintln!("{}", format_omitted_output(name));
        }
        if !self.dropout.is_empty() {
            self.apply_layer_rates(&mut model)?;
        }
        for DropoutPlacement { tensor, rate, mask } in &self.dropout_at {
            model
                .set_dropout_at(tensor, *rate, *mask)
                .map_err(|error| match error {
                    Error::UnknownTensor(_) => {
                        anyhow::anyhow!("{error}; `device-agent inspect` lists the tensors")
                    }
                    Error::UnknownChannelAxis(_) => {
                        anyhow::anyhow!("{error} with `{tensor}={rate}:axis=N`")
                    }
                    error => error.into(),
                })
                .context("--dropout-at")?;
        }
        if !self.dropout_at.is_empty() {
            for tensor in model.iter_tensors() {
                if let Some(dropout) = format_dropout(&tensor) {
                    eprintln!("{dropout} on {:?} {:?}", tensor.name, tensor.shape);
                }
            }
        } else if self.dropout.is_empty() && !model.has_dropout() {
            let advice = match model.list_dense_shapes() {
                Ok(layers) => format!(
                    "pass the training rate, such as `--dropout 0.2` for after each hidden layer, \
                     or a list with one rate for the input of each of its {} layers",
                    layers.len()
                ),
                Err(_) => PLACEMENT_ADVICE.into(),
            };
            bail!("the model has no dropout, which most exports omit; {advice}");
        }
        Ok(model)
    }

    fn apply_layer_rates(&self, model: &mut Model) -> Result<()> {
        let rates = match model.set_dropout(&self.dropout) {
            Err(error @ Error::AmbiguousDropout(_)) => {
                bail!("--dropout: {error}; {PLACEMENT_ADVICE}")
            }
            rates => rates.context("--dropout")?,
        };
        let shapes = model.list_dense_shapes().unwrap_or_default();
        for (layer, (rate, (input_count, output_count))) in (1..).zip(zip(rates, shapes)) {
            eprintln!(
                "dropout {rate} on the input of layer {layer} ({input_count} to {output_count})"
            );
        }
        Ok(())
    }
}

const PLACEMENT_ADVICE: &str = "list the tensors with `device-agent inspect`, and pass \
    `--dropout-at TENSOR=P` for each dropout that was used in training";
