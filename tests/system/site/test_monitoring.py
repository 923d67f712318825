"""A site's data in real InfluxDB and ntfy servers, and the files of deploy/monitoring.

Needs Debian's `influxdb` and `prometheus`, and `micromamba` to install ntfy.
"""

import json
import re

from harness.conda import install_conda_environment
from harness.influxdb import start_influxdb
from harness.machine import BOARDS, MachineSite
from harness.network import is_listening, reserve_port, send_request
from harness.paths import REPOSITORY
from harness.processes import run_command
from harness.tables import read_table
from harness.timing import wait_until

MONITORING_DIRECTORY = REPOSITORY / "deploy/monitoring"


def list_grafana_targets(file_name):
    panels = json.loads((MONITORING_DIRECTORY / file_name).read_text())["panels"]
    return [target for panel in panels for target in panel["targets"]]


def test_influxdb_receives_predictions_alerts_and_slices(sandbox):
    port = reserve_port()
    query_series = start_influxdb(sandbox, port)
    site = MachineSite(sandbox, f"influxdb.url = 'http://127.0.0.1:{port}/write?db=reticent'")
    site.start()
    feature = BOARDS["bearing"][-1]
    fault = site.schedule_fault("bearing", feature, 20)

    def query_rows(statement):
        return [row for series in query_series(statement) for row in series["values"]]

    statement = 'SELECT "kind", "device", "reason" FROM reticent_alert WHERE "open" = false'
    rows = wait_until(lambda: query_rows(statement), "the cleared alert")
    [alert] = site.request_json("/alerts")
    assert feature in alert["reason"]
    assert rows == [[alert["start_round"], "unfamiliar", "bearing", alert["reason"]]]

    site.coordinator.terminate()
    assert site.coordinator.wait() == 0
    export_directory = site.export_data()
    exported = read_table(export_directory / "predictions.csv")
    expected = [[int(row["round"]), row["class"], float(row["novelty"])] for row in exported]
    assert query_rows('SELECT "class", "novelty" FROM reticent_prediction') == expected
    assert {row[0] for row in expected} >= set(fault)
    cells = [row[f"bearing.{feature}"] for row in read_table(export_directory / "slices.csv")]
    rows = query_rows(f"SELECT value FROM reticent_feature WHERE feature = '{feature}'")
    assert [value for _, value in rows] == [float(cell) for cell in cells if cell]
    assert max(value for _, value in rows) > 8

    variables = {
        "$fleet": "home",
        "$device": "bearing",
        "$__interval": "10s",
        "$timeFilter": f"time >= {site.start_time}s AND time < {fault.stop}s",
    }
    dashboard = json.loads((MONITORING_DIRECTORY / "grafana-influxdb.json").read_text())
    menus = [item for item in dashboard["templating"]["list"] if item["type"] == "query"]
    for target in menus + list_grafana_targets("grafana-influxdb.json"):
        assert query_series(re.sub(r"\$\w+", lambda name: variables[name[0]], target["query"]))


def test_ntfy_shows_alert_as_text(sandbox):
    ntfy, port = install_conda_environment("ntfy", "ntfy=2.21.0") / "bin/ntfy", reserve_port()
    sandbox.start_process("ntfy", ntfy, "serve", "--listen-http", f"127.0.0.1:{port}")
    wait_until(lambda: is_listening(port), f"ntfy on port {port}")
    topic_url = f"http://127.0.0.1:{port}/pump"
    site = MachineSite(sandbox, f"[[webhook]]\nurl = '{topic_url}'")
    site.start()
    site.schedule_fault("bearing", BOARDS["bearing"][-1], 1_000)
    text = wait_until(
        lambda: send_request(f"{topic_url}/json?poll=1", "").text, "a notification", interval=1
    )
    notification, [alert] = json.loads(text), site.request_json("/alerts")
    assert notification["title"] == "home: unfamiliar readings"
    assert notification["message"] == alert["reason"]


def test_prometheus_accepts_rules_and_dashboard_queries(sandbox):
    rules_file = MONITORING_DIRECTORY / "prometheus-rules.yml"
    expressions = [target["expr"] for target in list_grafana_targets("grafana-prometheus.json")]
    rules = [{"record": f"panel_{index}", "expr": expr} for index, expr in enumerate(expressions)]
    panels_file = sandbox.directory / "panels.yml"
    panels_file.write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    run_command("promtool", "check", "rules", rules_file, panels_file)

    # The dashboard's tests check that the manual lists the metrics that a site exports.
    manual = (REPOSITORY / "docs/operation.md").read_text()
    names = re.findall(r"reticent_(\w+)", " ".join([rules_file.read_text(), *expressions]))
    assert [name for name in names if f"`{name}`" not in manual] == []

    # An alert that opens and clears between two scrapes still fires, for five minutes.
    labels = '{fleet="home",kind="unfamiliar"}'
    expression = 'count(ALERTS{alertname="ReticentAlert",alertstate="firing"}) or vector(0)'
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"reticent_alerts_open{labels}", "values": "0+0x20"},
            {"series": f"reticent_alerts_raised_total{labels}", "values": "0+0x5 1+0x15"},
        ],
        "promql_expr_test": [
            {"expr": expression, "eval_time": time, "exp_samples": [{"labels": "{}", "value": n}]}
            for time, n in [("4m", 0), ("7m", 1), ("15m", 0)]
        ],
    }
    # Only the fleet that has failed fires, and only after two minutes.
    expression = 'count by (fleet) (ALERTS{alertname="ReticentFleetDown",alertstate="firing"})'
    firing = [{"labels": '{fleet="press"}', "value": 1}]
    fleet_case = {
        "interval": "1m",
        "input_series": [
            {"series": 'reticent_fleet_up{fleet="home"}', "values": "1+0x10"},
            {"series": 'reticent_fleet_up{fleet="press"}', "values": "1+0x4 0+0x5"},
        ],
        "promql_expr_test": [
            {"expr": expression, "eval_time": time, "exp_samples": samples}
            for time, samples in [("6m", []), ("8m", firing)]
        ],
    }
    test_file = sandbox.directory / "rules-test.yml"
    test_file.write_text(json.dumps({"rule_files": [str(rules_file)], "tests": [case, fleet_case]}))
    run_command("promtool", "test", "rules", test_file)
