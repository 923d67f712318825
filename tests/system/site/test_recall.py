"""Recalling a span from the boards' history, without labelling it."""

from harness.machine import BOARDS, MachineSite
from harness.paths import COORDINATOR_BINARY
from harness.processes import run_coordinator, try_command
from harness.timing import wait_until


def test_recall_fetches_withheld_slices(sandbox):
    site = MachineSite(sandbox, speed=20)
    site.start()
    start = int(site.get_time()) + 40
    middle, end = start + 30, start + 60
    wait_until(lambda: site.request_json("/predictions")[0]["round"] > end, "the span to end")

    def count_reported(start, end):
        devices = site.request_json(f"/slices?from={start}&to={end}")["devices"]
        return sum(device["states"].count("reported") for device in devices)

    complete_count = 30 * len(BOARDS)
    assert count_reported(start, middle) < complete_count
    run_coordinator("recall", site.directory, "--from", start, "--to", middle)
    wait_until(lambda: count_reported(start, middle) == complete_count, "the first half")
    assert count_reported(middle, end) < complete_count
    response = site.request_json("/recall", {"from": middle, "to": end})
    assert response == {"rounds": {"start": middle, "end": end}}
    wait_until(lambda: count_reported(middle, end) == complete_count, "the second half")
    assert site.get_status()["labelled_rounds"] == 0

    for body in [{}, {"last": "1d"}, {"from": end + 5_000, "to": end + 5_001}, {"label": "a"}]:
        assert site.send_request("/recall", body).status == 400, body
    site.coordinator.terminate()
    site.coordinator.wait()
    result = try_command(COORDINATOR_BINARY, "recall", site.directory, "--last", "1m")
    assert result.returncode != 0
    assert "not running" in result.stderr
