"""`device-agent infer` and `inspect`."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from harness.paths import AGENT_BINARY, REFERENCE_DIRECTORY
from harness.sandbox import Sandbox

from .measurement import Measurement, measure_command

GRAPHS = {
    "cnn1d": "a convolutional network",
    "resmlp": "a residual network",
    "gru": "a recurrent network",
    "two-input": "a network with two inputs",
}


def repeat_inputs(sandbox: Sandbox, model: Path, row_count: int) -> Path:
    header, *rows = model.with_suffix(".inputs.csv").read_text().splitlines(True)
    path = sandbox.directory / "inputs.csv"
    path.write_text(header + "".join(rows[index % len(rows)] for index in range(row_count)))
    return path


def generate_network(sandbox: Sandbox, input_count: int, layer_count: int) -> tuple[Path, Path]:
    """Writes a network without dropout, whose activations are `h1`, `h2`, ..., and 100 inputs."""
    rng, width, nodes, weights = np.random.default_rng(0), 32, [], []
    for index, fan_in in enumerate([input_count] + [width] * (layer_count - 1)):
        matrix = rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, width)).astype(np.float32)
        weights.append(numpy_helper.from_array(matrix, f"w{index}"))
        nodes.append(helper.make_node("MatMul", [f"h{index}", f"w{index}"], [f"z{index}"]))
        nodes.append(helper.make_node("Relu", [f"z{index}"], [f"h{index + 1}"]))
    inputs = [helper.make_tensor_value_info("h0", TensorProto.FLOAT, [1, input_count])]
    outputs = [helper.make_tensor_value_info(f"h{layer_count}", TensorProto.FLOAT, [1, width])]
    model, rows = sandbox.directory / "model.onnx", sandbox.directory / "rows.csv"
    graph = helper.make_graph(nodes, "simulated", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), model)
    header = ",".join(f"x{index}" for index in range(input_count))
    np.savetxt(rows, rng.normal(size=(100, input_count)), "%.3f", ",", header=header, comments="")
    return model, rows


def benchmark_infer(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    infer, model = [AGENT_BINARY, "infer"], REFERENCE_DIRECTORY / "har-relu.onnx"
    path = repeat_inputs(sandbox, model, 10_000 * scale)
    yield measure_command("`infer`, a file of 10,000 rows", *infer, model, path)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        yield measure_command("`infer`, a pipe of 10,000 rows", *infer, model, stdin=cat.stdout)

    for name, description in GRAPHS.items():
        model = REFERENCE_DIRECTORY / f"graphs/{name}.onnx"
        path = repeat_inputs(sandbox, model, 300 * scale)
        yield measure_command(f"`infer`, 300 rows through {description}", *infer, model, path)

    dropout = ["--dropout-at", "h1=0.1"]
    files = generate_network(sandbox, input_count=5_000 * scale, layer_count=2)
    yield measure_command("`infer --dropout-at`, rows of 5,000 values", *infer, *files, *dropout)
    files = generate_network(sandbox, input_count=32, layer_count=30 * scale)
    yield measure_command("`infer --dropout-at`, 30 layers", *infer, *files, *dropout)
    yield measure_command("`inspect`, the same", AGENT_BINARY, "inspect", files[0])
