"""An agent on a metered link: a network namespace whose veth interface counts the bytes."""

import time

import pytest

from harness.faketime import HOUR
from harness.fleet import PASSIVE_POLICY
from harness.namespace import Namespace
from harness.recording import generate_recording

BUDGET_BYTES = 2_000_000


@pytest.mark.root
def test_link_budget_survives_restarts(sandbox, create_fleet, record_measurement):
    # Without a budget, 250 features would use about twice BUDGET_BYTES an hour.
    fleet = create_fleet(recording=generate_recording("a", feature_count=250), period=1, speed=90)
    namespace = Namespace(sandbox)
    namespace.move_agents(fleet, PASSIVE_POLICY)
    fleet.set_agent_setting("a", "link.budget", f'"{BUDGET_BYTES / 1e6} MB/hour"')
    fleet.start_coordinator()
    start_time = fleet.get_time()
    fleet.start_agent("a")
    for fraction in (0.3, 0.6):
        fleet.sleep_until(start_time + fraction * HOUR)
        fleet.restart_daemon("a")
    fleet.sleep_until(start_time + HOUR)
    fleet.stop_daemon("a")
    # Includes the packets that close the connection.
    time.sleep(0.5)

    interface_bytes = namespace.count_bytes(includes_ethernet=True)
    agent_bytes = sandbox.read_events("a", "metered")[-1]["bytes"]
    record_measurement(f"{interface_bytes:,} bytes on the interface, {agent_bytes:,} counted")
    assert 0.95 * BUDGET_BYTES <= interface_bytes <= BUDGET_BYTES
    assert agent_bytes == pytest.approx(interface_bytes, rel=0.05)
