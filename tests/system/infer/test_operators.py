"""The ONNX standard's operator tests, for every operator that docs/uncertainty.md lists.

The `onnx` package generates the cases. Each must match its expected output, or be refused with one
of the causes in REFUSALS.
"""

import csv
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from harness.paths import AGENT_BINARY, REPOSITORY
from harness.processes import try_command

pytestmark = pytest.mark.xdist_group("onnx")

# Operators for which the standard has no deterministic test. The Rust tests cover them.
UNTESTED_OPERATORS = {"RandomUniform", "RandomUniformLike", "Scaler", "ZipMap"}
# Operators that are supported on constants only.
CONSTANT_OPERATORS = {
    *("Constant", "ConstantOfShape", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Max", "Min", "Not", "Where"),
}
# Operators that are also tested with all of their inputs supplied at run time.
VARIADIC_OPERATORS = {"Add", "Concat", "Div", "Mul", "Sub", "Sum"}
# Operators whose optional outputs are not supported, and are removed from the cases.
SINGLE_OUTPUT_OPERATORS = {"Dropout", "LayerNormalization", "MaxPool"}
MIN_OPSET = 7

TYPE_REFUSAL = r"has type|casts to|not a tensor"
# For each operator, the only causes for which a float32 case may be refused.
REFUSALS = {
    "AveragePool": "dilations with `ceil_mode`",
    "BatchNormalization": "training mode",
    "Clip": "min < max",
    "Gemm": "expected two matrices",
    "LSTM": "peephole",
    "MatMul": "expected a matrix or a vector",
    "Max": "expected 2",
    "Min": "expected 2",
    "Pad": "non-negative pads",
    "Pow": "expected one value|has type uint",
}
GENERAL_REFUSAL = "empty shape|not finite"


def list_documented_operators():
    page = (REPOSITORY / "docs/uncertainty.md").read_text()
    table = page.split("| Kind | Operators |")[1].split("\n\n")[0]
    return sorted(set(re.findall(r"`(\w+)`", table)))


@pytest.fixture(scope="module")
def standard_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def read_arrays(case, operator):
    """Returns the inputs and the expected outputs of `case`."""
    inputs, outputs = ([to_array(value) for value in values] for values in case.data_sets[0])
    if operator == "Cast" and all(array.dtype.kind == "f" for array in inputs + outputs):
        # Every case includes NaN and infinity, which `infer` does not accept as input.
        inputs, outputs = (
            [np.nan_to_num(array, posinf=0, neginf=0) for array in arrays]
            for arrays in (inputs, outputs)
        )
    return inputs, outputs[:1] if operator in SINGLE_OUTPUT_OPERATORS else outputs


def build_model(case, inputs, input_count, output_count):
    """Returns the model with all but `input_count` inputs as initializers, and its input row."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, arrays = model.graph, [np.asarray(value) for value in inputs]
    del graph.output[output_count:]
    # `Not` has not changed since operator set 1, which its cases declare.
    if graph.node[0].op_type == "Not":
        model.opset_import[0].version = MIN_OPSET
    for declaration, array in list(zip(graph.input, arrays, strict=True))[input_count:]:
        graph.initializer.append(numpy_helper.from_array(array, declaration.name))
    if input_count == 0:
        graph.input.append(helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
        return model, np.zeros(1)
    return model, np.concatenate([array.ravel() for array in arrays[:input_count]])


def run_inference(path, model, row):
    onnx.save(model, path)
    command = [AGENT_BINARY, "infer", path, "--dropout", "0"]

    def run_with_width(width):
        lines = (",".join(map(str, values)) for values in row.reshape(-1, width).tolist())
        return try_command(*command, input="".join(f"{line}\n" for line in lines))

    # A dense chain with a fixed batch size takes its examples as separate rows.
    report = try_command(AGENT_BINARY, "inspect", path)
    if report.returncode != 0:
        return report
    return run_with_width(int(re.search(r"input values per row: (\d+)", report.stdout)[1]))


def is_stochastic(case):
    return case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name


@pytest.mark.parametrize("operator", sorted(set(list_documented_operators()) - UNTESTED_OPERATORS))
def test_standard_cases(operator, standard_cases, tmp_path, record_measurement):
    cases = [case for case in standard_cases if case.model.graph.node[0].op_type == operator]
    passed_count, refused_count, failures = 0, 0, []
    for case in cases:
        inputs, outputs = read_arrays(case, operator)
        if is_stochastic(case) or not all(hasattr(value, "dtype") for value in inputs):
            continue
        input_counts = [0 if operator in CONSTANT_OPERATORS else 1]
        # Most padding modes have only integer cases, which are supported as constants.
        input_counts += [0] if operator == "Pad" else []
        input_counts += [len(inputs)] if operator in VARIADIC_OPERATORS else []
        is_float32 = all(value.dtype == np.float32 for value in [*inputs[:1], *outputs[:1]])
        causes = [GENERAL_REFUSAL, REFUSALS.get(operator), None if is_float32 else TYPE_REFUSAL]
        for input_count in input_counts:
            model, row = build_model(case, inputs, input_count, len(outputs))
            result = run_inference(tmp_path / "model.onnx", model, row)
            if result.returncode != 0:
                refused_count += 1
                if not any(cause and re.search(cause, result.stderr) for cause in causes):
                    failures.append(f"{case.name}: {result.stderr}")
                continue
            actual = [float(row["mean"]) for row in csv.DictReader(result.stdout.splitlines())]
            expected = np.concatenate([np.ravel(output).astype(float) for output in outputs])
            if len(actual) == len(expected) and np.allclose(actual, expected, case.rtol, 1e-5):
                passed_count += 1
            else:
                failures.append(f"{case.name}: got {actual[:8]}, expected {expected[:8]}")
    record_measurement(f"{passed_count} passed, {refused_count} refused")
    assert not failures, "\n".join(failures)
    assert passed_count > 0
