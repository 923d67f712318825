"""Further fleets on a site's coordinator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .fleet import Fleet
from .processes import run_coordinator
from .recording import Recording
from .sandbox import Sandbox
from .site import Site
from .tables import write_table

# The `rounds.max_delay` of a trained fleet, in real time.
MAX_DELAY_SECONDS = 1


class AddedFleet(Fleet):
    """Runs `coordinator fleet add` on `site`. Its members' directories are outside the site.

    Unless it is empty, `settings` replaces fleet.toml, which a running daemon does not notice.
    """

    def __init__(self, site: Site, name: str, settings: str = "", **options: Any) -> None:
        self.name, self.path_prefix = name, f"/fleets/{name}"
        self.set_site(site)
        sandbox = site.sandbox.create_child(name)
        super().__init__(sandbox, settings, speed=site.speed, start_time=site.start_time, **options)

    def set_site(self, site: Site) -> None:
        """Sends later commands and requests to `site`."""
        self.directory = site.directory
        self.mqtt_port, self.http_port = site.mqtt_port, site.http_port

    def create_fleet(self, settings: str, init_arguments: Sequence[object]) -> None:
        run_coordinator("fleet", self.directory, "add", self.name, *init_arguments)
        if settings:
            path = self.get_fleet_directory() / "fleet.toml"
            path.write_text(f'fleet = "{self.name}"\n{settings}')

    def get_fleet_directory(self) -> Path:
        return self.directory / "fleets" / self.name

    def get_member_directory(self, name: str) -> Path:
        return self.sandbox.directory / name

    def enroll_member(self, name: str, *options: object) -> str:
        return super().enroll_member(name, *options, "--out", self.get_member_directory(name))

    def start(self) -> Self:
        """Starts every agent, and waits until all are present on the site's coordinator."""
        self.start_agents()
        self.wait_for_devices(len(self.recording.device_columns))
        return self


def create_trained_fleet(
    sandbox: Sandbox, recording: Recording, settings: str = "", speed: int = 10
) -> Fleet:
    """Returns a site whose own fleet has a model of `recording`, and rounds of one second."""
    table = write_table(sandbox.directory / "training.csv", recording.rows)
    return Fleet(
        sandbox,
        f'rounds.max_delay = "{MAX_DELAY_SECONDS * speed}s"\n{settings}',
        recording=recording,
        period=1,
        speed=speed,
        init_arguments=["--data", table],
    )


def add_warm_fleet(source: Fleet, name: str, recording: Recording | None = None) -> AddedFleet:
    """Adds a fleet with `--from source`. Its agents read `recording`, or else that of `source`."""
    return AddedFleet(
        source,
        name,
        recording=recording or source.recording,
        period=source.period,
        write_interval=source.period / source.speed / 3,
        init_arguments=["--from", source.name],
    )
