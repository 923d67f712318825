"""Time `device-agent bench` against ONNX Runtime, on one thread, and print the ratios.

The peer runs three graphs of the same networks, with inverted dropout before every layer:

  plain    the deterministic forward pass, with the true tanh
  moments  means and variances, with the squared weights precomputed and tanh in 7 pieces
  mc50     50 dropout samples as one batch

The time of a one-node graph is subtracted from each. It includes ONNX Runtime's fixed cost as well
as Python's, which favours the peer.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

Array = NDArray[np.float32]
Layers = Sequence[tuple[Array, Array]]  # (weights[in, out], bias[out])
Case = tuple[str, str, str]  # shape, activation, method

SHAPES = {"T": (16, 32, 16, 6), "S": (112, 64, 32, 10), "M": (250, 512, 512, 512, 512, 250)}
ACTIVATIONS = ("relu", "tanh")
KEEP_PROBABILITY = 0.9
SAMPLE_COUNT = 50
# Minimax 7-piece tanh, flat at -1 and 1; largest error 0.0176.
KNOTS = np.array([-2.3638, -1.2269, -0.588, 0.588, 1.2269, 2.3638])
VALUES = np.array([-1.0, -0.8594, -0.5455, 0.5455, 0.8594, 1.0])
SLOPES = np.r_[0.0, np.diff(VALUES) / np.diff(KNOTS), 0.0]


class Graph:
    """An ONNX graph under construction. Its one input is named "x"."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def add_reshape(self, x: str, *shape: int) -> str:
        return self.add_node("Reshape", x, self.add_constant(shape, np.int64))


class Session:
    """A one-thread session whose inputs and outputs are bound to fixed buffers."""

    def __init__(self, model: ModelProto, inputs: Mapping[str, Array]) -> None:
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.log_severity_level = 3
        self.session = ort.InferenceSession(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            # This pass removes Dropout even in training mode, which leaves zero variance.
            disabled_optimizers=["EliminateDropout"],
        )
        self.inputs = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        self.outputs = [np.zeros_like(array) for array in self.session.run(None, self.inputs)]
        self.binding = self.session.io_binding()
        for name, array in self.inputs.items():
            self.binding.bind_cpu_input(name, array)
        for output, array in zip(model.graph.output, self.outputs, strict=True):
            address = array.ctypes.data
            self.binding.bind_output(output.name, "cpu", 0, np.float32, array.shape, address)

    def time_burst(self, call_count: int) -> float:
        """Returns the CPU microseconds per call. Other processes cannot inflate thread CPU time."""
        run, binding = self.session.run_with_iobinding, self.binding
        run(binding)  # Loads the weights into the cache.
        start = time.thread_time()
        for _ in range(call_count):
            run(binding)
        return (time.thread_time() - start) / call_count * 1e6


def build_session(graph: Graph, output_names: Sequence[str], x: Array, width: int) -> Session:
    proto = helper.make_graph(
        graph.nodes,
        "peer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, (len(x), width))
            for name in output_names
        ],
        graph.constants,
    )
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return Session(model, {"x": x})


def build_overhead_session() -> Session:
    graph = Graph()
    return build_session(graph, [graph.add_node("Relu", "x")], np.zeros((1, 1), np.float32), 1)


def build_plain_session(layers: Layers, activation: str, x: Array) -> Session:
    graph, h = Graph(), "x"
    for i, (w, b) in enumerate(layers):
        if i:
            h = graph.add_node(activation.capitalize(), h)
        h = graph.add_node("Gemm", h, graph.add_constant(w), graph.add_constant(b))
    return build_session(graph, [h], x, len(layers[-1][1]))


def add_relu_moments(graph: Graph, mean: str, var: str) -> tuple[str, str]:
    """Adds the first two raw moments of max(X, 0) for X ~ N(mean, var)."""
    scale = graph.add_node(
        "Sqrt", graph.add_node("Add", graph.add_node("Add", var, var), graph.add_constant(1e-30))
    )
    z = graph.add_node("Div", mean, scale)
    cdf = graph.add_node(
        "Mul",
        graph.add_node("Add", graph.add_node("Erf", z), graph.add_constant(1.0)),
        graph.add_constant(0.5),
    )
    density = graph.add_node(
        "Exp",
        graph.add_node(
            "Sub",
            graph.add_constant(-math.log(2 * math.sqrt(math.pi))),
            graph.add_node("Mul", z, z),
        ),
    )
    first = graph.add_node(
        "Add", graph.add_node("Mul", mean, cdf), graph.add_node("Mul", scale, density)
    )
    return first, graph.add_node(
        "Add", graph.add_node("Mul", var, cdf), graph.add_node("Mul", mean, first)
    )


def build_moments_session(layers: Layers, activation: str, x: Array) -> Session:
    """With k = KEEP_PROBABILITY, uses var_out = (E[h^2] - k mean^2) (W^2 / k), for few nodes."""
    graph, mean, var = Graph(), "x", ""
    for i, (w, b) in enumerate(layers):
        if i == 0:
            dropout_variance, gain = (
                graph.add_node("Mul", mean, mean),
                (1 - KEEP_PROBABILITY) / KEEP_PROBABILITY,
            )
        elif activation == "relu":
            mean, second = add_relu_moments(graph, mean, var)
            kept = graph.add_node(
                "Mul", graph.add_node("Mul", mean, mean), graph.add_constant(KEEP_PROBABILITY)
            )
            dropout_variance, gain = (
                graph.add_node("Relu", graph.add_node("Sub", second, kept)),
                1 / KEEP_PROBABILITY,
            )
        else:  # f(x) = -1 + sum of six hinges, all evaluated as one [6, batch * width] tensor
            shifted = graph.add_node(
                "Sub", graph.add_reshape(mean, 1, -1), graph.add_constant(KNOTS[:, None])
            )
            r1, r2 = add_relu_moments(graph, shifted, graph.add_reshape(var, 1, -1))
            slope_changes = np.diff(SLOPES)[None]
            mean = graph.add_node(
                "Gemm", graph.add_constant(slope_changes), r1, graph.add_constant([-1.0])
            )
            second = graph.add_node(
                "Gemm",
                graph.add_constant(2 * VALUES * slope_changes),
                r1,
                graph.add_constant([1.0]),
            )
            second = graph.add_node(
                "Gemm", graph.add_constant(np.diff(SLOPES**2)[None]), r2, second
            )
            kept = graph.add_node(
                "Mul", graph.add_node("Mul", mean, mean), graph.add_constant(KEEP_PROBABILITY)
            )
            dropout_variance = graph.add_reshape(
                graph.add_node("Relu", graph.add_node("Sub", second, kept)), len(x), -1
            )
            mean, gain = graph.add_reshape(mean, len(x), -1), 1 / KEEP_PROBABILITY
        var = graph.add_node("MatMul", dropout_variance, graph.add_constant(w * w * gain))
        mean = graph.add_node("Gemm", mean, graph.add_constant(w), graph.add_constant(b))
    return build_session(graph, [mean, var], x, len(layers[-1][1]))


def build_monte_carlo_session(layers: Layers, activation: str, x: Array) -> Session:
    graph = Graph()
    h = graph.add_node("Tile", "x", graph.add_constant((SAMPLE_COUNT, 1), np.int64))
    for i, (w, b) in enumerate(layers):
        if i:
            h = graph.add_node(activation.capitalize(), h)
        h = graph.add_node(
            "Dropout",
            h,
            graph.add_constant(1 - KEEP_PROBABILITY),
            graph.add_constant(True, np.bool_),
        )
        h = graph.add_node("Gemm", h, graph.add_constant(w), graph.add_constant(b))
    h, axis = graph.add_reshape(h, SAMPLE_COUNT, len(x), -1), graph.add_constant([0], np.int64)
    mean = graph.add_node("ReduceMean", h, axis, keepdims=0)
    offset = graph.add_node("Sub", h, mean)
    var = graph.add_node("ReduceMean", graph.add_node("Mul", offset, offset), axis, keepdims=0)
    session = build_session(graph, [mean, var], x, len(layers[-1][1]))
    session.time_burst(1)
    if session.outputs[1].max() < 1e-9:
        raise RuntimeError("all samples are equal, so dropout was optimised away")
    return session


def generate_layers(shape: Sequence[int], activation: str, rng: np.random.Generator) -> Layers:
    gain = 2 if activation == "relu" else 1
    return [
        (
            rng.normal(0, math.sqrt(gain / i), (i, o)).astype(np.float32),
            rng.normal(0, 0.1, o).astype(np.float32),
        )
        for i, o in itertools.pairwise(shape)
    ]


def time_sessions(sessions: Mapping[str, Session], seconds: float) -> dict[str, float]:
    """Returns each session's minimum microseconds per call, over short interleaved bursts."""
    best = {name: session.time_burst(1) for name, session in sessions.items()}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, session in sessions.items():
            best[name] = min(best[name], session.time_burst(math.ceil(700 / best[name])))
    return best


def time_peer(batch: int, seconds: float) -> dict[Case, float]:
    """Returns the microseconds of each graph on each network, and the overhead per call."""
    graphs = {"plain": build_plain_session, "moments": build_moments_session}
    if batch == 1:
        graphs["mc50"] = build_monte_carlo_session
    times: dict[Case, float] = {}
    for shape, activation in itertools.product(SHAPES, ACTIVATIONS):
        rng = np.random.default_rng(0)
        layers = generate_layers(SHAPES[shape], activation, rng)
        x = rng.normal(size=(batch, SHAPES[shape][0])).astype(np.float32)
        sessions = {name: build(layers, activation, x) for name, build in graphs.items()}
        for name, micros in time_sessions(
            sessions | {"overhead": build_overhead_session()}, seconds
        ).items():
            times[shape, activation, name] = micros
    return times


def time_agent(agent: str, batch: int, seconds: float) -> dict[Case, float]:
    command = [agent, "bench", "--json", f"--batch={batch}", f"--seconds={seconds}"]
    rows = json.loads(subprocess.check_output(command))
    return {(row["shape"], row["activation"], row["method"]): row["micros"] for row in rows}


def print_table(batch: int, best: Mapping[Case, float]) -> None:
    """Prints a Markdown table with one column per network."""
    networks = list(itertools.product(SHAPES, ACTIVATIONS))
    overhead = min(best[*network, "overhead"] for network in networks)

    def list_times(method: str, offset: float = 0) -> list[float]:
        return [best.get((*network, method), math.nan) - offset for network in networks]

    agent_times = {
        name: list_times(name) for name in ("diagonal", "diagonal-exact", "correlated", "mc")
    }
    peer_times = {name: list_times(name, overhead) for name in ("plain", "moments", "mc50")}
    rows = {f"`{name}`, µs": times for name, times in agent_times.items()}
    rows |= {f"ONNX Runtime `{name}`, µs": times for name, times in peer_times.items()}
    for method, peer_method in [
        *(("diagonal", name) for name in peer_times),
        ("correlated", "mc50"),
    ]:
        ratios = [
            slow / fast
            for slow, fast in zip(peer_times[peer_method], agent_times[method], strict=True)
        ]
        rows[f"`{method}`, times faster than `{peer_method}`"] = ratios

    print(f"\n| Batch {batch} |", " | ".join(map(" ".join, networks)), "|")
    print("|---|" + "--:|" * len(networks))
    for title, values in rows.items():
        cells = ["" if math.isnan(value) else f"{float(f'{value:.3g}'):g}" for value in values]
        if any(cells):
            print(f"| {title} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binaries", help="the directory that contains device-agent")
    parser.add_argument("--rounds", type=int, default=3, help="measurements per side")
    parser.add_argument("--seconds", type=float, default=0.5, help="time per network and side")
    args = parser.parse_args()
    agent = os.path.join(args.binaries, "device-agent")
    print(f"ONNX Runtime {ort.__version__}")
    for batch in (1, 256):
        best: dict[Case, float] = {}
        for _ in range(args.rounds):
            times = time_agent(agent, batch, args.seconds) | time_peer(batch, args.seconds)
            best = {case: min(micros, best.get(case, math.inf)) for case, micros in times.items()}
        print_table(batch, best)


if __name__ == "__main__":
    main()
