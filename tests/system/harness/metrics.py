"""A site's Prometheus metrics. Needs Debian's `prometheus`."""

import re

from .paths import REPOSITORY
from .processes import run_command
from .site import Site


def get_validated_metrics(site: Site, token: str | None = None) -> str:
    """Asserts that the metrics pass promtool and are documented, and returns them."""
    metrics = site.send_request("/metrics", token=token).text
    run_command("promtool", "check", "metrics", input=metrics)
    names = re.findall(r"^# TYPE reticent_(\w+)", metrics, re.MULTILINE)
    manual = (REPOSITORY / "docs/operation.md").read_text()
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []
    return metrics
