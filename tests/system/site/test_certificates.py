"""Reissuing the coordinator's certificate on a site with an enrolled device."""

import socket
import ssl

import pytest

from harness.paths import AGENT_BINARY, COORDINATOR_BINARY
from harness.processes import run_command, run_coordinator, try_command

NEW_NAME = "hub.example"


def verify_server(port, ca_file):
    """Completes a TLS handshake on loopback with OpenSSL, which verifies `NEW_NAME`."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        context.wrap_socket(connection, server_hostname=NEW_NAME).close()


@pytest.fixture
def site(create_site):
    site = create_site()
    site.enroll_device("a", {"command": "yes 1 | head -100", "fields": ["x"]})
    return site


def assert_device_connects(site):
    output = try_command(AGENT_BINARY, "check", site.get_member_directory("a")).stdout
    assert "ok      coordinator: responds" in output


def test_reissue_keeps_ca(site):
    run_coordinator("reissue", site.directory, "--host", NEW_NAME)
    site.start_coordinator()
    verify_server(site.mqtt_port, site.get_member_directory("a") / "ca.pem")
    assert_device_connects(site)


def test_reissue_without_ca_key(site):
    tls = site.directory / "tls"
    (tls / "ca.key").unlink()
    refusal = try_command(COORDINATOR_BINARY, "reissue", site.directory, "--host", NEW_NAME)
    assert refusal.returncode == 1
    assert "--new-ca" in refusal.stderr

    run_coordinator("reissue", site.directory, "--host", NEW_NAME, "--new-ca")
    verify = ["openssl", "verify", "-verify_hostname", NEW_NAME, "-CAfile", tls / "ca.pem"]
    run_command(*verify, tls / "server.pem")
    coordinator = site.start_coordinator()
    assert_device_connects(site)

    coordinator.terminate()
    coordinator.wait(60)
    (site.get_member_directory("a") / "ca.pem").write_bytes((tls / "ca.pem").read_bytes())
    (tls / "broker.pem").unlink()
    site.start_coordinator()
    verify_server(site.mqtt_port, tls / "ca.pem")
    assert_device_connects(site)
