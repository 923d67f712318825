"""Time the reference networks in `device-agent` and in ONNX Runtime, on one thread.

ONNX Runtime runs each network in two ways:

  plain  one forward pass, with the dropout nodes removed
  mc50   50 dropout samples, as one batch or as 50 calls, whichever is faster

The time of a one-node graph is subtracted from each call. It includes ONNX Runtime's fixed cost as
well as Python's, which favours the peer. The time of `correlated` depends on the input, so our
figures are means over the 10 reference rows. The networks are in $RETICENT_SHARED/reference/graphs.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper
from ort import SAMPLE_COUNT, Array, Session, build_overhead_session, time_sessions

NETWORKS = ("cnn1d", "tcn", "dscnn", "gru", "convlstm", "resmlp", "two-input")
SHARED_DIRECTORY = Path(os.environ.get("RETICENT_SHARED") or Path(__file__).parents[3] / "shared")
GRAPH_DIRECTORY = SHARED_DIRECTORY / "reference/graphs"
# Timed in addition to the fastest instruction set, where the processor supports them.
NARROW_INSTRUCTION_SETS = ("avx2", "sse4.2")


def remove_dropout(model: ModelProto) -> None:
    """Replaces each Dropout node, and each product with a random mask, by an Identity node."""
    random_tensors: set[str] = set()
    for node in list(model.graph.node):
        is_masked = not random_tensors.isdisjoint(node.input)
        if node.op_type == "Dropout" or (node.op_type == "Mul" and is_masked):
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1]))
        elif node.op_type == "RandomUniformLike" or is_masked:
            random_tensors.update(node.output)
            model.graph.node.remove(node)


def set_batch_size(model: ModelProto, batch_size: int) -> None:
    """Rewrites the constants in which the exporters fixed the batch size at 1."""
    graph = model.graph
    del graph.value_info[:]
    for declaration in (*graph.input, *graph.output):
        declaration.type.tensor_type.shape.dim[0].dim_value = batch_size
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    batch_inputs = {"Reshape": (1,), "ConstantOfShape": (0,), "LSTM": (5, 6)}
    for node in graph.node:
        for index in batch_inputs.get(node.op_type, ()):
            value = constants[node.input[index]].copy()
            if node.op_type == "LSTM":
                value = np.repeat(value, batch_size, axis=1)
            else:
                value[value.tolist().index(1)] = batch_size
            node.input[index] = f"batched_{len(graph.initializer)}"
            graph.initializer.append(numpy_helper.from_array(value, node.input[index]))


def build_session(name: str, row: Array, batch_size: int, has_dropout: bool) -> Session:
    model = onnx.load(GRAPH_DIRECTORY / f"{name}.onnx")
    if not has_dropout:
        remove_dropout(model)
    inputs = {}
    for declaration in model.graph.input:
        shape = [dimension.dim_value for dimension in declaration.type.tensor_type.shape.dim]
        values, row = np.split(row, [math.prod(shape)])
        inputs[declaration.name] = np.repeat(values.reshape(shape), batch_size, axis=0)
    if batch_size > 1:
        set_batch_size(model, batch_size)
    session = Session(model, inputs)
    session.time_burst(1)
    if batch_size > 1 and np.ptp(session.outputs[0], axis=0).max() == 0:
        raise RuntimeError(f"{name}: all samples are equal, so dropout was optimised away")
    return session


def time_agent(agent: Path, name: str, row: Array, *options: str) -> dict[str, float]:
    arguments = [f"--model={GRAPH_DIRECTORY / name}.onnx", f"--input={','.join(map(str, row))}"]
    command = [str(agent), "bench", "--json", "--seconds=0.05", *arguments, *options]
    timings = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {timing["method"]: timing["micros"] for timing in timings}


def is_supported(agent: Path, instruction_set: str) -> bool:
    command = [str(agent), "bench", "--seconds=0", f"--instructions={instruction_set}"]
    return subprocess.run(command, capture_output=True).returncode == 0


def time_network(
    agent: Path, name: str, repeat_count: int, instruction_sets: Sequence[str]
) -> dict[str, float]:
    """Returns the microseconds of each method. The two sides alternate row by row."""
    path = GRAPH_DIRECTORY / f"{name}.inputs.csv"
    rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)
    sessions = {
        "plain": build_session(name, rows[0], 1, has_dropout=False),
        "single": build_session(name, rows[0], 1, has_dropout=True),
        "batch": build_session(name, rows[0], SAMPLE_COUNT, has_dropout=True),
        "overhead": build_overhead_session(),
    }
    variants: dict[str, list[str]] = {"": []}
    variants |= {f"{level} ": [f"--instructions={level}"] for level in instruction_sets}
    peer: dict[str, float] = defaultdict(lambda: math.inf)
    agent_times: dict[str, list[float]] = defaultdict(lambda: [math.inf] * len(rows))
    for _ in range(repeat_count):
        for index, row in enumerate(rows):
            for prefix, options in variants.items():
                for method, micros in time_agent(agent, name, row, *options).items():
                    times = agent_times[prefix + method]
                    times[index] = min(times[index], micros)
            for method, micros in time_sessions(sessions, 0.05).items():
                peer[method] = min(peer[method], micros)
    plain, single, batch = (peer[key] - peer["overhead"] for key in ("plain", "single", "batch"))
    results = {method: statistics.fmean(times) for method, times in agent_times.items()}
    return results | {"peer plain": plain, "peer mc50": min(batch, SAMPLE_COUNT * single)}


def print_table(results: Mapping[str, Mapping[str, float]]) -> None:
    def list_times(method: str) -> list[float]:
        return [times.get(method, math.nan) for times in results.values()]

    def list_ratios(method: str, peer_method: str) -> list[float]:
        return [times[peer_method] / times[method] for times in results.values()]

    plain_ratios = list_ratios("plain", "peer plain")
    rows = {
        "`--dropout 0`, µs": list_times("plain"),
        "`diagonal`, µs": list_times("diagonal"),
        "`correlated`, µs": list_times("correlated"),
        "`mc`, µs": list_times("mc"),
        "ONNX Runtime `plain`, µs": list_times("peer plain"),
        "ONNX Runtime `mc50`, µs": list_times("peer mc50"),
        "`--dropout 0`, times faster than `plain`": plain_ratios,
        "`correlated`, times faster than `mc50`": list_ratios("correlated", "peer mc50"),
    }
    for level in NARROW_INSTRUCTION_SETS:
        rows[f"`--dropout 0` with {level}, µs"] = list_times(f"{level} plain")
        rows[f"`correlated` with {level}, µs"] = list_times(f"{level} correlated")
    print("\n| Batch 1 |", " | ".join(f"`{name}`" for name in results), "|")
    print("|---|" + "--:|" * len(results))
    for title, values in rows.items():
        if not any(map(math.isnan, values)):
            print(f"| {title} |", " | ".join(f"{float(f'{x:.3g}'):g}" for x in values), "|")
    mean_ratio = statistics.geometric_mean(plain_ratios)
    print(f"\n`--dropout 0` is {mean_ratio:.2f} times as fast as `plain` (geometric mean).")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binaries", type=Path, help="the directory that contains device-agent")
    parser.add_argument("--repeats", type=int, default=5, help="measurements per row")
    args = parser.parse_args()
    agent = args.binaries / "device-agent"
    levels = [level for level in NARROW_INSTRUCTION_SETS if is_supported(agent, level)]
    print_table({name: time_network(agent, name, args.repeats, levels) for name in NETWORKS})


if __name__ == "__main__":
    main()
