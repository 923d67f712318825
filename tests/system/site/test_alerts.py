"""Alerts of a live site, on every interface that carries them."""

import json
import signal
import socket
import ssl

import pytest

from harness.machine import BOARDS, MachineSite
from harness.network import reserve_port
from harness.processes import run_command, run_coordinator
from harness.tables import read_table
from harness.timing import wait_until
from harness.webhook import Webhook

MAX_DELAY_ROUNDS = 5
RAISED, CLEARED = ("alert_raised", "unfamiliar"), ("alert_cleared", "unfamiliar")


def format_webhook(url, **settings):
    keys = "".join(f"{key} = '{value}'\n" for key, value in settings.items())
    return f"[[webhook]]\nurl = '{url}'\n{keys}"


@pytest.mark.cpu_bound
def test_first_fault_raises_one_alert(sandbox, is_quick, record_measurement):
    webhook = Webhook(sandbox)
    unresponsive = sandbox.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    dead_ports = [unresponsive.getsockname()[1], reserve_port()]
    urls = [*(f"http://127.0.0.1:{port}/" for port in dead_ports), webhook.url]
    site = MachineSite(sandbox, "".join(map(format_webhook, urls)), speed=10 if is_quick else 1)
    site.start()
    _, messages = site.connect_application("home/alerts", "home/predictions")
    fault = site.schedule_fault("bearing", "rms", 200)

    request = wait_until(lambda: webhook.requests, "the alert")[0]
    alert = request.body["alert"]
    assert (alert["kind"], alert["device"], alert["end"]) == ("unfamiliar", "bearing", None)
    [feature] = alert["features"]
    assert (feature["feature"], round(feature["value"] / 10)) == ("rms", 1)
    assert 0.8 < feature["usual"]["low"] < feature["usual"]["high"] < 1.2
    assert alert["reason"].startswith("bearing.rms is ")
    delay = site.start_time + (request.unix_time - site.start_time) * site.speed - fault.start
    record_measurement(f"{delay:.1f} rounds from the fault to the webhook: {alert['reason']}")
    # An accelerated clock multiplies the machine's scheduling delays.
    assert delay <= MAX_DELAY_ROUNDS + 5 + (site.speed - 1)

    assert site.request_json("/status")["alerts"] == [alert]
    assert alert["reason"] in run_coordinator("status", site.directory)
    metrics = site.send_request("/metrics").text
    assert 'reticent_alerts_open{fleet="home",kind="unfamiliar"} 1' in metrics
    assert site.request_json("/predictions")[0]["contributions"] == {"bearing": 1}

    wait_until(lambda: len(webhook.requests) > 1, "the alert to clear", timeout=300)
    assert webhook.list_events() == [RAISED, CLEARED]
    cleared = webhook.requests[1].body["alert"]
    assert 0 <= cleared["end_round"] - fault.stop < 40
    assert site.request_json("/alerts") == [cleared]
    assert site.request_json(f"/alerts?from={fault.start + 100}&to={fault.stop}") == [cleared]
    assert site.request_json(f"/alerts?from={cleared['end_round']}") == []
    assert site.request_json(f"/alerts?to={cleared['start_round']}") == []
    assert site.send_request("/alerts?limit=0").status == 400
    for event in ("alert_raised", "alert_cleared"):
        assert [record["id"] for record in sandbox.read_events("coordinator", event)] == [1]
    [row] = read_table(site.export_data() / "alerts.csv")
    assert (row["reason"], row["end"]) == (cleared["reason"], cleared["end"])

    def list_payloads(topic):
        return [json.loads(message.payload) for message in messages if message.topic == topic]

    wait_until(lambda: list_payloads("home/alerts") == [[], [alert], []], "the MQTT alerts")
    rounds = {prediction["round"] for prediction in list_payloads("home/predictions")}
    assert rounds >= set(fault), "the dead webhooks must not cost a prediction"
    assert "secret-path" not in run_coordinator("settings", site.directory)


def create_tls_context(sandbox):
    """Returns a server context for 127.0.0.1, and the path of its self-signed certificate."""
    certificate, key = sandbox.directory / "webhook.pem", sandbox.directory / "webhook.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=w"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    run_command(*request.split(), *extensions.split(), "-out", certificate, "-keyout", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


def test_alert_is_retried_and_survives_restart(sandbox):
    tls, ca_file = create_tls_context(sandbox)
    flaky, refusing = Webhook(sandbox, [503, 429], tls), Webhook(sandbox, [404])
    token_file = sandbox.directory / "token"
    token_file.write_text("tk_123\n")
    settings = format_webhook(flaky.url, ca_file=ca_file, token_file=token_file)
    site = MachineSite(sandbox, settings + format_webhook(refusing.url))
    site.start()
    feature = BOARDS["bearing"][-1]
    site.schedule_fault("bearing", feature, 10_000)

    wait_until(lambda: flaky.list_events() == [RAISED] * 3, "two retries")
    request = flaky.requests[-1]
    assert (request.path, request.headers["authorization"]) == ("/secret-path", "Bearer tk_123")
    assert feature in request.body["message"]
    assert "&lt;!channel&gt;" in request.body["text"]
    assert not {"<", ">"} & set(request.body["text"])
    assert "channel" not in str(request.headers)
    assert site.request_json("/status")["dropped"]["webhook request"] == 1
    assert "secret-path" not in sandbox.read_log("coordinator")

    site.coordinator.kill()
    site.coordinator.wait()
    site.coordinator = site.start_coordinator()
    _, messages = site.connect_application("home/alerts")
    retained = wait_until(lambda: messages, "the retained alerts")[0]
    assert json.loads(retained.payload) == [request.body["alert"]]
    site.wait_for_devices(len(BOARDS))

    site.agents["flow"].send_signal(signal.SIGSTOP)
    wait_until(lambda: len(refusing.requests) == 2, "the lost device")
    assert refusing.requests[1].body["alert"]["device"] == "flow"
    site.agents["flow"].send_signal(signal.SIGCONT)
    wait_until(lambda: len(refusing.requests) == 3, "the device to return")
    site.faults.clear()
    wait_until(lambda: len(refusing.requests) == 4, "the first alert to clear")
    lost = [("alert_raised", "device_lost"), ("alert_cleared", "device_lost")]
    assert refusing.list_events() == [RAISED, *lost, CLEARED]
