//! What the importer computes, and what it rejects. `tests/system` has the ONNX standard's tests.

use std::fs;

use super::*;
use reticent_nn::{DropoutMask, Error, proto::DOUBLE};

const IDENTITY_LAYER: [&str; 2] =
    ["w = Reshape (1,0,0,0,0,1,0,0,0,0,1,0,0,0,0,1) [4,4]", "a = MatMul x w"];

#[test]
fn softmax_spans_only_its_group() {
    let groupings: [&[&str]; 4] = [
        &["b = Reshape a [-1,2]"],
        &["s = Shape a end=1", "t = Concat s [2,2] axis=0", "b = Reshape a t"],
        &["c = Reshape a [-1,2,2]", "b = Flatten c axis=2"],
        &["c = Reshape a [2,2]", "b = Unsqueeze c [0]"],
    ];
    for grouping in groupings {
        let model =
            import_text(&[-1, 4], &[&IDENTITY_LAYER[..], grouping, &["y = Softmax b"]].concat());
        assert_close(&predict_mean(&model, &[0.0, 3f32.ln(), 5.0, 5.0]), &[0.25, 0.75, 0.5, 0.5]);
    }
}

#[test]
fn softmax_axis_follows_the_opset() {
    let mut model = build_model(&[1, 2, 2], &["y = Softmax x axis=1"]);
    assert_close(&predict_mean(&import(&model).unwrap(), &[0.0; 4]), &[0.5; 4]);
    model.opset_import[0].version = 11;
    assert_close(&predict_mean(&import(&model).unwrap(), &[0.0; 4]), &[0.25; 4]);
}

#[test]
fn omitted_attribute_value_is_zero() {
    let cases: [(&str, [f32; 4]); 3] = [
        ("y = Gemm a w (9,9,9,9) beta=", [-2.0, 1.0, 7.0, 0.0]),
        ("y = Clip a min= max=6", [0.0, 1.0, 6.0, 0.0]),
        ("y = LeakyRelu a alpha=", [0.0, 1.0, 7.0, 0.0]),
    ];
    for (line, expected) in cases {
        let model = import_text(&[-1, 4], &[&IDENTITY_LAYER[..], &[line]].concat());
        assert_close(&predict_mean(&model, &[-2.0, 1.0, 7.0, 0.0]), &expected);
    }
}

#[test]
fn float64_arithmetic_is_rejected() {
    let import_double = |lines: &[&str]| {
        let mut model = build_model(&[], lines);
        model.graph.as_mut().unwrap().inputs = vec![declare_tensor("x", DOUBLE, &[-1, 2])];
        import(&model)
    };
    assert_rejected(import_double(&["y = Sub x (1800000000,0)"]), "float64");
    assert!(import_double(&["a = Cast x to=1", "y = Relu a"]).is_ok());
    assert_rejected(import(&build_model(&[1, 2], &["a = Cast x to=11", "y = Relu a"])), "float64");
}

#[test]
fn equivalent_layers_import_equally() {
    let weights = "w = Reshape (1,2,3,4) [2,2]";
    let variants: [&[&str]; 3] = [
        &[weights, "y = Gemm x w (2,4) transB=1"],
        &[weights, "t = Transpose w", "a = MatMul x t", "b = Cast a to=1", "y = Add (2,4) b"],
        &[
            weights,
            "s = Shape x",
            "a = Reshape x s",
            "b = Flatten a",
            "u = Identity w",
            "y = Gemm b u (2,4) transB=1",
        ],
    ];
    let layers = variants
        .map(|lines| import_text(&[-1, 2], lines).to_sequential().unwrap().fuse_layers().unwrap());
    assert!(layers.iter().all(|other| *other == layers[0]));
    assert_eq!(layers[0].layers[0].weights, ndarray::array![[1.0, 3.0], [2.0, 4.0]]);
}

#[test]
fn dense_chain_with_fixed_batch_takes_single_rows() {
    let model = import_text(&[32, 4], &[&IDENTITY_LAYER[..], &["y = Mul a (1,2,3,4)"]].concat());
    assert_close(&predict_mean(&model, &[1.0; 4]), &[1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn inputs_and_outputs_are_concatenated() {
    let mut model = build_model(&[1, 2], &["y = Mul x z", "difference = Sub x z"]);
    let graph = model.graph.as_mut().unwrap();
    graph.inputs.push(declare_tensor("z", FLOAT, &[1, 1]));
    graph.outputs.push(declare_tensor("difference", FLOAT, &[1, 2]));
    assert_close(
        &predict_mean(&import(&model).unwrap(), &[2.0, 3.0, 5.0]),
        &[10.0, 15.0, -3.0, -2.0],
    );
}

#[test]
fn label_output_is_omitted() {
    let lines = [
        "a = ai.onnx.ml.Scaler x offset=1,2 scale=2,4",
        "y = ai.onnx.ml.ZipMap a",
        "index = ArgMax a axis=1",
        "label = ai.onnx.ml.ArrayFeatureExtractor [7,8] index",
    ];
    let mut model = build_model(&[-1, 2], &lines);
    model.graph.as_mut().unwrap().outputs.insert(0, declare_tensor("label", INT64, &[-1]));
    let model = import(&model).unwrap();
    assert_eq!(model.omitted_outputs(), ["label"]);
    assert_close(&predict_mean(&model, &[2.0, 4.0]), &[2.0, 8.0]);
}

#[test]
fn rejections_name_the_cause() {
    let cases: [(&[&str], &str); 12] = [
        (
            &["a = Sin x", "b = com.example.Relu a", "c = Loop b", "y = Sin c"],
            "operators: Loop, Sin, com.example.Relu",
        ),
        (&["y = ArgMax x"], "operators: ArgMax"),
        (&["y = MatMul x x"], "MatMul (node `y`): input `x` is computed at run time"),
        (&["y = MatMul x <3,2>"], "the weights expect 3 columns"),
        (&["y = Cast x to=7"], "casts to int64"),
        (&["y = Mul x (1,2,3)"], "do not broadcast"),
        (&["y = Div x (0)"], "not finite"),
        (&["y = Relu x slope=2"], "attribute `slope`"),
        (&["y = BatchNormalization x <2> <2> <2> <2> training_mode=1"], "training mode"),
        (&["a y = Dropout x"], "optional output"),
        (
            &["u = RandomUniformLike x", "m = Less u (0.5)", "a = Mul x m", "y = Mul a m"],
            "two tensors",
        ),
        (&["u = RandomUniformLike x", "y = Add x u"], "only supported as dropout masks"),
    ];
    for (lines, expected) in cases {
        assert_rejected(import(&build_model(&[-1, 2], lines)), expected);
    }
    assert_rejected(import(&build_model(&[-1, -1, 3], &["y = Relu x"])), "2 dynamic axes");
}

#[test]
fn oversized_models_are_rejected_before_allocation() {
    let cases: [(&[i64], &[&str], &str); 6] = [
        (&[1 << 40, 1 << 40], &["y = Relu x"], "elements in one tensor"),
        (&[1, 2], &["y = Tile x [1000000,1000000]"], "elements in one tensor"),
        (&[1, 2], &["a = ConstantOfShape [1000000,1000000]", "y = Add x a"], "weights"),
        (&[1, 1, 1000, 1000], &["y = MaxPool x kernel_shape=500,500"], "tensor elements in total"),
        (&[1, 256, 100, 100], &["y = Conv x <64,256,3,3>"], "multiply-adds"),
        (&[100_000, 1, 1], &["y = LSTM x <1,4,1> <1,4,1>"], "nodes after unrolling"),
    ];
    for (input_shape, lines, expected) in cases {
        let result = allocation_counter::measure(|| {
            assert_rejected(import(&build_model(input_shape, lines)), expected)
        });
        assert!(result.bytes_max < 200 << 20, "{lines:?} allocated {} bytes", result.bytes_max);
    }
    assert_rejected(import(&build_model(&[1], &["y = Relu x"; 20_000])), "nodes and tensors");
    let sparse_file = tempfile::NamedTempFile::new().unwrap();
    sparse_file.as_file().set_len((128 << 20) + 1).unwrap();
    assert_rejected(Model::read_onnx(sparse_file.path()), "128 MiB");
}

#[test]
fn invalid_weight_shapes_are_rejected() {
    for (dims, expected) in [
        ([i64::MAX; 2], "limit"),
        ([0, 1 << 40], "limit"),
        ([-2; 2], "negative"),
        ([2, 3], "has 4 values"),
    ] {
        let mut model = build_model(&[1, 2], &["y = MatMul x <2,2>"]);
        model.graph.as_mut().unwrap().initializers[0].dims = dims.into();
        assert_rejected(import(&model), expected);
    }
}

#[test]
fn external_weights_stay_in_the_model_directory() {
    let root = tempfile::tempdir().unwrap();
    let (directory, outside) = (root.path().join("model"), root.path().join("outside"));
    let weights = [9f32, 1.0, 2.0, 3.0, 4.0].map(f32::to_le_bytes).concat();
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("inside"), &weights).unwrap();
    fs::write(directory.join("short"), &weights[..19]).unwrap();
    fs::write(&outside, &weights).unwrap();
    let read_with_location = |location: &str| {
        let mut model = build_model(&[1, 2], &["y = MatMul x <2,2>"]);
        let tensor = &mut model.graph.as_mut().unwrap().initializers[0];
        tensor.floats.clear();
        tensor.external = [("location", location), ("offset", "4")]
            .map(|(key, value)| (key.into(), value.into()))
            .into();
        fs::write(directory.join("model.onnx"), model.encode_to_vec()).unwrap();
        Model::read_onnx(&directory.join("model.onnx"))
    };

    assert_close(
        &predict_mean(&read_with_location("inside").unwrap(), &[1.0, 10.0]),
        &[31.0, 42.0],
    );
    assert_rejected(read_with_location("short"), "expected 16 bytes, got 15");
    assert_rejected(read_with_location("missing"), "cannot read `missing`");
    assert_rejected(read_with_location("."), "not a regular file");
    assert_rejected(read_with_location("../outside"), "outside the model's directory");
    assert_rejected(read_with_location(outside.to_str().unwrap()), "outside the model's directory");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, directory.join("link")).unwrap();
        assert_rejected(read_with_location("link"), "outside the model's directory");
    }
}

fn list_dropouts(model: &Model) -> Vec<(&str, f32, &[usize])> {
    let tensors = model.iter_tensors().filter_map(|tensor| Some((tensor.name, tensor.dropout?)));
    tensors.map(|(name, dropout)| (name, dropout.rate, &dropout.mask_shape[..])).collect()
}

#[test]
fn random_masks_import_as_dropout() {
    let pytorch = [
        "c = ConstantOfShape [1,2,1]",
        "u = RandomUniformLike c",
        "k = Less u (0.8)",
        "f = Cast k to=1",
        "m = Div f (0.8)",
        "y = Mul x m",
    ];
    let keras = [
        "u = RandomUniform shape=1,2,1",
        "k = GreaterOrEqual u (0.2)",
        "s = Mul x (1.25)",
        "y = Where k s (0)",
    ];
    let tf2onnx = [
        "u = RandomUniform shape=1,2,1",
        "k = GreaterOrEqual u (0.2)",
        "n = Not k",
        "z = Mul (0) n",
        "s = Mul x (1.25)",
        "d = Mul k s",
        "y = Add d z",
    ];
    for (lines, name) in [(&pytorch[..], "y"), (&keras[..], "y"), (&tf2onnx[..], "d")] {
        let model = import_text(&[1, 2, 3], lines);
        assert_eq!(list_dropouts(&model), [(name, 0.2, &[1, 2, 1][..])]);
        assert_close(&predict_mean(&model, &[1.0; 6]), &[1.0; 6]);
    }
}

#[test]
fn dropout_is_placed_by_tensor_name() {
    let lines = [
        "c = Conv x <4,2,3>",
        "t = Transpose c perm=0,2,1",
        "r = Relu t",
        "d = Dropout r (0.5)",
        "y = MatMul d <4,1>",
    ];
    let mut model = import_text(&[1, 2, 8], &lines);
    model.set_dropout_at("c", 0.1, DropoutMask::Channels).unwrap();
    model.set_dropout_at("r", 0.3, DropoutMask::Channels).unwrap();
    model.set_dropout_at("x", 0.2, DropoutMask::Axis(2)).unwrap();
    assert_eq!(
        list_dropouts(&model),
        [("x", 0.2, &[1, 1, 8][..]), ("c", 0.1, &[1, 4, 1]), ("d", 0.3, &[1, 1, 4])]
    );
    assert_eq!(
        model.set_dropout_at("x", 0.1, DropoutMask::Channels),
        Err(Error::UnknownChannelAxis("x".into()))
    );
    assert_eq!(
        model.set_dropout_at("z", 0.1, DropoutMask::Elements),
        Err(Error::UnknownTensor("z".into()))
    );
}

#[test]
fn bare_rate_is_rejected_where_ambiguous() {
    let graphs: [&[&str]; 3] = [
        &["a = Reshape x [1,1,4]", "y = Conv a <2,1,3>"],
        &["a = MatMul x <4,4>", "b = Add a x", "y = MatMul b <4,1>"],
        &["a = Reshape x [2,1,2]", "y = GRU a <1,6,2> <1,6,2>"],
    ];
    for lines in graphs {
        let mut model = import_text(&[1, 4], lines);
        assert_rejected(model.set_dropout(&[0.2]), "ambiguous");
        assert!(model.set_dropout(&[0.0]).is_ok());
    }
    let mut chain = import_text(
        &[1, 4],
        &["a = MatMul x <4,4>", "s = Sigmoid a", "b = Mul a s", "y = MatMul b <4,1>"],
    );
    assert_eq!(chain.set_dropout(&[0.2]), Ok(vec![0.0, 0.2]));
}
