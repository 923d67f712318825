"""Compares our live accuracy with streaming LDA and extra trees, and prints a table.

Every learner gets all slices, and predicts each batch before its labels are known. Labels are
either prompt, or 100 rounds late and given for a tenth of the rounds. Figures are means over the
seeds. The tables are read from `data` under RETICENT_SHARED, which defaults to ../shared.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesClassifier

TABLES = ["hydraulic-valve", "hydraulic-pump", "cwru", "skab", "har", "sports", "gas"]
BATCH_ROUNDS = 50
TREE_COUNT = 40
TREE_REFIT_BATCHES = 4
SHRINKAGE = 1e-6

Array = NDArray[Any]


class LabelSchedule(NamedTuple):
    delay_rounds: int
    fraction: float


SCHEDULES = [LabelSchedule(0, 1.0), LabelSchedule(100, 0.1)]


def predict_lda(features: Array, classes: Array, queries: Array) -> Array:
    """Fits linear discriminant analysis to `features`, and returns the class of each query."""
    known, indices, counts = np.unique(classes, return_inverse=True, return_counts=True)
    means = np.eye(len(known))[indices].T @ features / counts[:, None]
    residuals = features - means[indices]
    covariance = residuals.T @ residuals / len(features)
    covariance += SHRINKAGE * np.diag(np.diag(covariance) + 1e-6)
    weights = np.linalg.solve(covariance, means.T)
    logits = queries @ weights - (means.T * weights).sum(0) / 2 + np.log(counts)
    return np.asarray(known[logits.argmax(1)])


def score_peers(path: Path, schedule: LabelSchedule, seed: int) -> list[float]:
    """Returns the live accuracies of LDA and of extra trees."""
    table = pd.read_csv(path).query("split != 'test'")
    init_count, classes = int((table.split == "init").sum()), pd.factorize(table.label)[0]
    features = table[[column for column in table if "." in column]].to_numpy(float)
    initial = features[:init_count]
    features = np.nan_to_num((features - np.nanmean(initial, 0)) / (np.nanstd(initial, 0) + 1e-12))
    is_labelled = np.random.default_rng(seed).random(len(table)) < schedule.fraction
    is_labelled[:init_count] = True
    trees = ExtraTreesClassifier(TREE_COUNT, random_state=seed)
    predictions = []
    for index, start in enumerate(range(init_count, len(table), BATCH_ROUNDS)):
        rows = np.flatnonzero(is_labelled[: max(start - schedule.delay_rounds, init_count)])
        if index % TREE_REFIT_BATCHES == 0 or len(set(classes[rows])) > trees.n_classes_:
            trees.fit(features[rows], classes[rows])
        queries = features[start : start + BATCH_ROUNDS]
        lda_classes = predict_lda(features[rows], classes[rows], queries)
        predictions.append([lda_classes, trees.predict(queries)])
    return [float(value) for value in (np.hstack(predictions) == classes[init_count:]).mean(1)]


def score_reticent(programs: Path, path: Path, schedule: LabelSchedule, seed: int) -> float:
    """Returns the live accuracy of `coordinator simulate`."""
    options = (
        f"--json --policy passive --frame-rounds 4 --seed {seed}"
        f" --label-delay {schedule.delay_rounds} --label-share {schedule.fraction}"
    )
    command = [str(programs / "coordinator"), "simulate", "--data", str(path), *options.split()]
    return float(json.loads(subprocess.check_output(command))["live_accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the directory of the release binaries")
    parser.add_argument("--tables", nargs="+", default=TABLES, help="the tables to run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    args = parser.parse_args()
    data_directory = Path(os.environ.get("RETICENT_SHARED", "../shared")) / "data"
    print("\n| Live %, prompt / scarce labels | Reticent | Streaming LDA | Extra trees |")
    print("|---|--:|--:|--:|")
    for name in args.tables:
        path, means = data_directory / f"{name}.csv.gz", []
        for schedule in SCHEDULES:
            runs = [
                [
                    score_reticent(args.programs, path, schedule, seed),
                    *score_peers(path, schedule, seed),
                ]
                for seed in range(args.seeds)
            ]
            means.append(100 * np.mean(runs, 0))
        cells = [f"{prompt:.1f} / {scarce:.1f}" for prompt, scarce in zip(*means, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
