"""Alerts, and the connections to other programs."""

import json
from collections.abc import Iterator

from harness.influxdb import start_influxdb
from harness.machine import MachineSite
from harness.network import reserve_port
from harness.processes import Process, get_cpu_seconds, run_command
from harness.sandbox import Sandbox
from harness.site import APPLICATION, Site
from harness.timing import wait_until
from harness.webhook import Webhook

from .measurement import Measurement, measure_coordinator, measure_daemon, measure_requests


def benchmark_alerts(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    port, webhook = reserve_port(), Webhook(sandbox)
    start_influxdb(sandbox, port)
    settings = f"""
        rounds.max_delay = "20s"
        influxdb.url = "http://127.0.0.1:{port}/write?db=reticent"
        webhook = [{{ url = "{webhook.url}" }}]
    """
    site = MachineSite(sandbox, settings, speed=150)
    site.start()

    def raise_and_clear_alert() -> None:
        event = ("alert_cleared", "unfamiliar")
        cleared_count = webhook.list_events().count(event)
        site.schedule_fault("bearing", "rms", 20)
        wait_until(lambda: webhook.list_events().count(event) > cleared_count, "a cleared alert")

    baseline_seconds = get_cpu_seconds(site.coordinator)
    for _ in range(5 * scale):
        raise_and_clear_alert()
    description = "5 alerts to a webhook, and their rounds to InfluxDB"
    yield measure_daemon(description, site.coordinator, baseline_seconds)
    yield measure_requests("ten `/alerts`, the same", site, site.coordinator, ["/alerts"])


def measure_mqtt_labels(
    description: str, site: Site, coordinator: Process, label_count: int, *options: object
) -> Measurement:
    """Publishes one label in each message, with the `options` of `mosquitto_pub`."""

    def count_labels() -> int:
        return int(site.request_json("/status")["labelled_rounds"])

    initial_count, baseline_seconds = count_labels(), get_cpu_seconds(coordinator)
    start = site.start_time - 100_000 + initial_count
    labels = ({"label": "a", "at": start + index} for index in range(label_count))
    lines = "".join(f"{json.dumps(label)}\n" for label in labels)
    run_command("mosquitto_pub", "-t", "home/labels", "-q", 1, "-l", *options, input=lines)
    wait_until(lambda: count_labels() == initial_count + label_count, "the labels", interval=0.5)
    return measure_daemon(description, coordinator, baseline_seconds)


def benchmark_broker(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    site, label_count = Site(sandbox), 500 * scale
    coordinator = site.start_coordinator()
    ca_file = site.get_member_directory(APPLICATION) / "ca.pem"
    options = ["-V", 5, "-h", "127.0.0.1", "-p", site.mqtt_port, "--cafile", ca_file]
    options += ["-u", APPLICATION, "-P", site.read_token()]
    description = "500 labels from an MQTT 5 client"
    yield measure_mqtt_labels(description, site, coordinator, label_count, *options)

    port = reserve_port()
    sandbox.start_mosquitto(
        port,
        f"allow_anonymous true\nmax_queued_messages {label_count}\nconnection site\n"
        f"address 127.0.0.1:{site.mqtt_port}\nbridge_cafile {ca_file}\ntopic home/labels out 1\n"
        f"remote_username {APPLICATION}\nremote_password {site.read_token()}",
    )
    options = ["-h", "127.0.0.1", "-p", port]
    description = "500 labels through a Mosquitto bridge"
    yield measure_mqtt_labels(description, site, coordinator, label_count, *options)

    hosts = [f"--host=hub-{index}.example" for index in range(10 * scale)]
    yield measure_coordinator("`reissue`, 10 host names", "reissue", site.directory, *hosts)
