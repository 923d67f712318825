"""Compare our training step with the same step in PyTorch, on one thread, and print the ratios.

A step draws 50 examples and scales them, and runs seven 112-64-32 branches with their heads. The
224-128-10 trunk sees each example twice: whole, and with slices masked and imputed from
their verdicts. Then come the gradients, Adam, and the moving average of the weights.

  eager  a module for each branch, and the default Adam
  bmm    all branches as one batched product, and fused Adam
"""

import argparse
import itertools
import math
import os
import subprocess
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

# As in crates/learn/examples/step.rs.
DEVICES, FEATURES, CLASSES, EXAMPLES, BATCH = 7, 112, 10, 1000, 50
BRANCH, TRUNK = (FEATURES, 64, 32), 128
# As in crates/learn/src/train/step.rs and crates/model/src/verdict.rs.
ALL_MASKED_PROBABILITY, ABSENCE_PROBABILITY, MAX_MASK_RATE = 0.5, 0.2, 0.8
MARGINS, FEATURES_PER_CLASS = torch.tensor([0.3, 0.7, 0.95]), 5
SPARSE_FEATURES = 1 + CLASSES * FEATURES_PER_CLASS


class Separate:
    """Branches as they are usually written."""

    def __init__(self) -> None:
        inputs, hidden, width = BRANCH
        self.bodies = [
            nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.ReLU())
            for _ in range(DEVICES)
        ]
        self.heads = [nn.Linear(width, CLASSES) for _ in range(DEVICES)]
        self.parameters = list(nn.ModuleList([*self.bodies, *self.heads]).parameters())

    def __call__(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = [body(x) for body, x in zip(self.bodies, slices, strict=True)]
        logits = [head(x) for head, x in zip(self.heads, embeddings, strict=True)]
        return torch.stack(embeddings), torch.stack(logits)


class Batched:
    """Branches whose weights are stacked."""

    def __init__(self) -> None:
        self.parameters = [
            nn.Parameter(torch.empty(DEVICES, rows, outputs).uniform_(-1, 1) / math.sqrt(inputs))
            for inputs, outputs in itertools.pairwise((*BRANCH, CLASSES))
            for rows in (inputs, 1)
        ]

    def __call__(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        w1, b1, w2, b2, w3, b3 = self.parameters
        embeddings = b2.baddbmm(b1.baddbmm(slices, w1).relu_(), w2).relu_()
        return embeddings, b3.baddbmm(embeddings, w3)


class Trainer:
    """Its tensors are indexed by device first, then by example."""

    def __init__(self, branches: Separate | Batched, fused: bool) -> None:
        self.slices = torch.rand(DEVICES, EXAMPLES, FEATURES)
        self.labels = torch.randint(CLASSES, (EXAMPLES,))
        self.spreads, self.centres = torch.std_mean(self.slices, 1, keepdim=True)
        self.branches = branches
        self.imputation_embeddings = nn.Parameter(
            torch.rand(DEVICES * SPARSE_FEATURES, BRANCH[-1]) - 0.5
        )
        self.feature_offsets = torch.arange(DEVICES)[:, None] * SPARSE_FEATURES
        self.trunk = nn.Sequential(
            nn.Linear(DEVICES * BRANCH[-1], TRUNK), nn.ReLU(), nn.Linear(TRUNK, CLASSES)
        )
        self.weights = [*branches.parameters, self.imputation_embeddings, *self.trunk.parameters()]
        self.average = [weights.detach().clone() for weights in self.weights]
        self.adam = torch.optim.Adam(self.weights, lr=1.5e-3, fused=fused)

    def mask_slices(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """The second view of each example."""
        top, classes = logits.detach().softmax(-1).topk(2)
        indices = classes * FEATURES_PER_CLASS + self.feature_offsets[..., None] + 1
        indices[..., 0] += torch.bucketize(top[..., 0] - top[..., 1], MARGINS)
        indices[..., 1] += FEATURES_PER_CLASS - 1
        all_hidden, hidden, some_absent, absent = torch.rand(4, BATCH, 1)
        hidden = torch.where(all_hidden < ALL_MASKED_PROBABILITY, 1.0, hidden * MAX_MASK_RATE)
        absent = torch.where(some_absent < ABSENCE_PROBABILITY, absent * MAX_MASK_RATE, 0.0)
        to_hide, to_omit = torch.rand(2, DEVICES, BATCH, 1)
        view = torch.where(
            to_hide < hidden, embedding(indices, self.imputation_embeddings).sum(2), embeddings
        )
        return torch.where(
            to_omit < absent, embedding(self.feature_offsets, self.imputation_embeddings), view
        )

    def step(self) -> None:
        rows = torch.randint(EXAMPLES, (BATCH,))
        slices = self.slices.index_select(1, rows).sub_(self.centres).div_(self.spreads)
        labels = self.labels[rows]
        embeddings, logits = self.branches(slices.clamp_(-8, 8))
        views = torch.cat([embeddings, self.mask_slices(embeddings, logits)], 1)
        loss = cross_entropy(logits.flatten(0, 1), labels.repeat(DEVICES))
        loss = loss + cross_entropy(self.trunk(views.transpose(0, 1).flatten(1)), labels.repeat(2))
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.weights, 0.05)

    def measure_step(self, seconds: float) -> float:
        """The microseconds of the fastest step in so many seconds."""
        best, deadline = math.inf, time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            self.step()
            best = min(best, time.perf_counter() - start)
        return best * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", help="the directory that has examples/step")
    parser.add_argument("--rounds", type=int, default=5, help="measurements of each side")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    peers = {"eager": Trainer(Separate(), fused=False), "bmm": Trainer(Batched(), fused=True)}
    ours, theirs = math.inf, dict.fromkeys(peers, math.inf)
    for _ in range(args.rounds):
        step = os.path.join(args.programs, "examples", "step")
        ours = min(ours, float(subprocess.check_output([step])))
        theirs = {name: min(theirs[name], peer.measure_step(1)) for name, peer in peers.items()}
    print(f"\nPyTorch {torch.__version__}\n")
    print("| One training step | µs | Ours, times faster |\n|---|--:|--:|")
    print(f"| Ours | {ours:.0f} | |")
    for name, micros in theirs.items():
        print(f"| PyTorch `{name}` | {micros:.0f} | {micros / ours:.1f} |")


if __name__ == "__main__":
    main()
