"""A fleet on an external broker that restarts, or that retains an oversized message."""

from harness.brokers import Mosquitto
from harness.fleet import FAST_SETTINGS
from harness.network import reserve_port
from harness.site import COORDINATOR
from harness.timing import Stopwatch, wait_until


def test_broker_restart_without_persistence(sandbox, create_fleet, record_measurement):
    broker = Mosquitto(sandbox)
    fleet = create_fleet(FAST_SETTINGS + broker.format_coordinator_settings())
    broker.start_for_site(fleet)
    fleet.start().train_model().wait_for_weights()
    broker.restart_process()
    stopwatch = Stopwatch()
    fleet.wait_for_weights(newer_than=fleet.request_json("/status")["model_version"])
    record_measurement(f"every device had newer weights after {stopwatch}")


def test_retained_oversized_message(sandbox, create_fleet):
    port = reserve_port()
    sandbox.start_mosquitto(port)
    client, _ = sandbox.connect_mqtt(port)
    for topic in ("home/down/a", "home/up/a"):
        client.publish(topic, bytes(2 << 20), qos=1, retain=True).wait_for_publish()
    fleet = create_fleet(f'{FAST_SETTINGS}mqtt.broker.url = "mqtt://127.0.0.1:{port}"')
    fleet.start().train_model().wait_for_weights()
    for name in (COORDINATOR, "a"):
        assert len(sandbox.read_events(name, "mqtt_message_oversized")) == 1, name
        assert fleet.count_connections(name) == 1, name

    def get_oversized_counts():
        dropped = fleet.request_json("/status")["dropped"]
        return [count for reason, count in dropped.items() if "oversized" in reason]

    assert wait_until(get_oversized_counts, "the count in the status", timeout=15) == [1]
