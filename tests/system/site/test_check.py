"""`device-agent check` beside a running agent, under the shipped Mosquitto configuration."""

from harness.brokers import Mosquitto
from harness.paths import AGENT_BINARY
from harness.processes import try_command
from harness.timing import wait_until

SOURCE = {"command": "while sleep 0.02; do date +%N; done", "fields": ["x"]}


def test_check_beside_running_agent(sandbox, create_site):
    broker = Mosquitto(sandbox)
    site = create_site(broker.format_coordinator_settings(), speed=30)
    site.enroll_device("a", SOURCE)
    broker.start_for_site(site)
    coordinator = site.start_coordinator()
    site.spawn_daemon("a")
    site.wait_for_devices(1)

    def run_check():
        return try_command(AGENT_BINARY, "check", site.get_member_directory("a"))

    wait_until(lambda: run_check().returncode == 0, "a stored slice")
    assert sandbox.read_log("mosquitto").count("u'a'") == 1, "only the agent logged in"

    coordinator.kill()
    wait_until(lambda: "FAILED  coordinator" in run_check().stdout, "a backlog", timeout=120)
    assert "unacknowledged frames from the last" in run_check().stdout
    assert sandbox.read_events("a", "mqtt_disconnected") == []

    broker.process.kill()
    broker.process.wait()
    assert "FAILED  coordinator: cannot connect" in run_check().stdout
