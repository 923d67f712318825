//! ONNX files: import, and inference with each accepted model.
#![no_main]

use reticent_nn::{Method, Model, Predictor};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = Model::from_onnx(bytes.to_vec()) else { return };
    for method in [Method::Diagonal, Method::Correlated] {
        let Ok(mut predictor) = Predictor::new(&model, method) else { continue };
        // The sampling fallback repeats a plain pass thousands of times, which is slow.
        if matches!(method, Method::Correlated) && predictor.sampling_reason().is_some() {
            continue;
        }
        let (input, output_count) = (vec![0.5; predictor.input_count()], predictor.output_count());
        let output = predictor.predict(&input);
        assert_eq!([output.mean.len(), output.variance.len()], [output_count; 2]);
    }
});
