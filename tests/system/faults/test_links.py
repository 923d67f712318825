"""Links with low bandwidth, latency, resets and partitions."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness.delivery import assert_delivered_once, install_outbox_audit
from harness.fleet import FAST_SETTINGS, PASSIVE_POLICY, Fleet, build_fast_settings
from harness.proxy import Proxy
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.tables import write_table
from harness.timing import Stopwatch, wait_until


def insert_proxy(fleet, name, **proxy_options):
    """Routes the agent `name` through a new proxy."""
    proxy = Proxy(fleet.sandbox, [fleet.mqtt_port], **proxy_options)
    fleet.set_agent_setting(name, "broker", f'"mqtts://127.0.0.1:{proxy.port}"')
    return proxy


def test_link_resets_and_partition(create_fleet, record_measurement):
    bandwidths = {f"kbps-{kbps}": kbps for kbps in (200, 700, 5000)}
    # 150 features use half of the lowest bandwidth.
    recording = generate_recording(list(bandwidths), feature_count=150)
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY, recording=recording)
    proxies = [insert_proxy(fleet, name, kbps=kbps) for name, kbps in bandwidths.items()]
    install_outbox_audit(fleet.start())

    def inject_faults(proxy):
        for delay in (1.1, 1.3, 1.7):
            time.sleep(delay)
            proxy.reset_connections()
        time.sleep(2)
        proxy.simulate_partition(seconds=4)

    first_round = fleet.get_round()
    with ThreadPoolExecutor() as pool:
        list(pool.map(inject_faults, proxies))
    stopwatch, round_count = Stopwatch(), fleet.get_round() - first_round
    slice_count = assert_delivered_once(fleet)
    record_measurement(f"{slice_count} slices stored once, {stopwatch} after the partition")
    assert slice_count >= 0.9 * len(proxies) * round_count


def test_large_weights_on_slow_link(sandbox, create_fleet, record_measurement):
    settings = build_fast_settings(first_steps=10) + "model.branch = [512, 512, 512, 512, 512]"
    fleet = create_fleet(settings, recording=generate_recording("a"))
    insert_proxy(fleet, "a", kbps=200)
    fleet.start().train_model(label_seconds=2)
    stopwatch = Stopwatch()
    fleet.wait_for_weights(timeout=120)
    byte_count = sandbox.read_events(COORDINATOR, "pushed")[0]["bytes"]
    record_measurement(f"{byte_count:,} bytes in {stopwatch}")
    assert byte_count >= 1e6
    assert fleet.count_connections("a") == 1


def test_predictions_ignore_arrival_order(sandbox):
    prediction_count, start_time = 12, int(time.time())
    recording = generate_recording(is_timestamped=True)
    table = write_table(sandbox.directory / "table.csv", recording.rows)

    def start_fleet(name, delays):
        fleet = Fleet(
            sandbox.create_child(name),
            PASSIVE_POLICY + 'rounds.max_delay = "8s"',
            recording=recording,
            period=1,
            speed=2,
            start_time=start_time,
            init_arguments=["--data", table],
        )
        for device, delay in zip(recording.device_columns, delays, strict=True):
            insert_proxy(fleet, device, delay_seconds=delay)
        return fleet.start()

    def get_first_predictions(fleet):
        def get_predictions():
            return fleet.request_json("/predictions?count=100")[::-1]

        wait_until(lambda: len(get_predictions()) >= prediction_count, "enough predictions")
        return get_predictions()[:prediction_count]

    ascending = start_fleet("ascending", [0, 0.1, 0.2])
    descending = start_fleet("descending", [0.2, 0.1, 0])
    ascending.first_round = descending.first_round = ascending.get_round() + 2
    assert get_first_predictions(ascending) == get_first_predictions(descending)
