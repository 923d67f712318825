"""One input of each source kind, and its writing end."""

import os
import tty
from pathlib import Path
from typing import IO

from .network import reserve_port
from .sandbox import Sandbox


class SourceInputs:
    """`settings` has each kind's `[[source]]` keys. `mqtt` reads from Mosquitto on `mqtt_port`."""

    def __init__(self, sandbox: Sandbox, topic: str, max_queued_messages: int) -> None:
        self.sandbox, self.mqtt_port = sandbox, reserve_port()
        broker_settings = f"allow_anonymous true\nmax_queued_messages {max_queued_messages}"
        sandbox.start_mosquitto(self.mqtt_port, broker_settings)
        file, fifo = sandbox.directory / "readings.txt", sandbox.directory / "readings.fifo"
        pty_master, pty_slave = os.openpty()
        sandbox.cleanup.callback(os.close, pty_slave)
        tty.setraw(pty_slave)
        file.touch()
        os.mkfifo(fifo)
        self.targets: dict[str, int | Path] = {"serial": pty_master, "command": fifo, "file": file}
        self.settings: dict[str, dict[str, object]] = {
            "serial": {"serial": os.ttyname(pty_slave)},
            "mqtt": {"mqtt": f"mqtt://127.0.0.1:{self.mqtt_port}", "topic": topic},
            "command": {"command": f"cat '{fifo}'"},
            "file": {"file": str(file)},
            "stdin": {"stdin": True},
        }

    def open_writer(self, kind: str) -> IO[bytes]:
        """Opens `serial`, `command` or `file`. `command` blocks until the agent opens the FIFO."""
        return self.sandbox.cleanup.enter_context(open(self.targets[kind], "wb"))
