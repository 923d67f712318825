"""The exported model reproduces the coordinator's predictions in ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest

from harness.tables import read_table


@pytest.mark.cpu_bound
def test_export_matches_onnx_runtime(start_har_site, record_measurement):
    # Calibration is applied after the mixture, and is not exported.
    site, _ = start_har_site('sampling = { policy = "passive", without = ["calibration"] }')
    site.sleep_until(site.get_time() + 500)
    export_directory = site.export_data()
    slices = {row["time"]: row for row in read_table(export_directory / "slices.csv")}
    complete_rounds = [
        row
        for row in read_table(export_directory / "predictions.csv")
        if all(kind == "slice" for column, kind in row.items() if column.startswith("gave."))
    ]
    assert len(complete_rounds) >= 300
    manifest = json.loads((export_directory / "model/model.json").read_text())

    def run_model(file_name, inputs):
        session = onnxruntime.InferenceSession(export_directory / "model" / file_name)
        return session.run(None, {"input": np.asarray(inputs, np.float32)})[0]

    inputs = {
        device["name"]: [
            [slices[row["time"]][f"{device['name']}.{feature}"] for feature in device["features"]]
            for row in complete_rounds
        ]
        for device in manifest["devices"]
    }
    exported = run_model("model.onnx", np.hstack(list(inputs.values())))
    embeddings = [run_model(f"{name}.branch.onnx", values) for name, values in inputs.items()]
    trunk_outputs = run_model("trunk.onnx", np.hstack(embeddings))
    network_outputs = run_model("network.onnx", np.hstack(list(inputs.values())))
    assert (trunk_outputs.argmax(1) == network_outputs.argmax(1)).all()

    columns = [f"probability.{name}" for name in manifest["task"]["classes"]]
    published = np.array([[float(row[column]) for column in columns] for row in complete_rounds])
    agreement = np.mean(published.argmax(1) == exported.argmax(1))
    mean_difference = np.abs(published - exported).max(1).mean()
    record_measurement(f"same class in {agreement:.1%}; probabilities {mean_difference:.3f} apart")
    assert agreement >= 0.99
    # The coordinator also propagates the dropout variance, which flattens its probabilities.
    assert mean_difference <= 0.03
