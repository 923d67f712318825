"""A temporary directory, and the processes, threads and clients that a test starts in it."""

import json
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from .network import is_listening
from .processes import Process, find_daemon
from .timing import wait_until


@dataclass
class Sandbox:
    """Everything that its methods start is stopped, in reverse order, when `cleanup` closes."""

    directory: Path
    cleanup: ExitStack

    def create_child(self, name: str) -> "Sandbox":
        """Returns a sandbox in the subdirectory `name`, with the same lifetime."""
        (self.directory / name).mkdir()
        return Sandbox(self.directory / name, self.cleanup)

    def start_process(self, log_name: str, *command: object, **options: Any) -> Process:
        """Starts `command`, and appends its standard error to the log `log_name`."""
        with self.get_log_path(log_name).open("ab") as log:
            process = subprocess.Popen(list(map(str, command)), stderr=log, **options)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def run_periodically(self, task: Callable[[], object], interval: float) -> None:
        """Calls `task` on a background thread every `interval` seconds."""
        stopped = threading.Event()

        def run_loop() -> None:
            while not stopped.wait(interval):
                task()

        thread = threading.Thread(target=run_loop, daemon=True)
        thread.start()
        self.cleanup.callback(thread.join)
        self.cleanup.callback(stopped.set)

    def get_log_path(self, log_name: str) -> Path:
        return self.directory / f"{log_name}.log"

    def read_log(self, log_name: str) -> str:
        return self.get_log_path(log_name).read_text()

    def read_events(self, log_name: str, event: str) -> list[dict[str, Any]]:
        """Returns the records of a JSON log that have this `event`."""
        complete_lines = self.read_log(log_name).split("\n")[:-1]
        return [json.loads(line) for line in complete_lines if f'"event":"{event}"' in line]

    def wait_for_event(self, log_name: str, event: str, **fields: object) -> None:
        def is_logged() -> bool:
            records = self.read_events(log_name, event)
            return any(fields.items() <= record.items() for record in records)

        wait_until(is_logged, f"the event {event} {fields} in {log_name}.log")

    def start_mosquitto(self, port: int, settings: str = "allow_anonymous true") -> Process:
        config = self.directory / f"mosquitto-{port}.conf"
        config.write_text(f"listener {port} 127.0.0.1\nuser root\n{settings}\n")
        process = self.start_process(f"mosquitto-{port}", find_daemon("mosquitto"), "-c", config)
        wait_until(lambda: is_listening(port), f"Mosquitto on port {port}")
        return process

    def connect_mqtt(
        self,
        port: int,
        *topic_filters: str,
        credentials: tuple[str, str] | None = None,
        ca_file: Path | None = None,
    ) -> tuple[Client, list[MQTTMessage]]:
        """Returns a subscribed Paho client, and the list to which its messages are appended."""
        client, ready = Client(CallbackAPIVersion.VERSION2), threading.Event()
        messages: list[MQTTMessage] = []
        if credentials:
            client.username_pw_set(*credentials)
        if ca_file:
            client.tls_set(str(ca_file))

        def handle_connect(*_: object) -> None:
            if topic_filters:
                client.subscribe([(topic_filter, 1) for topic_filter in topic_filters])
            else:
                ready.set()

        client.on_connect = handle_connect
        client.on_subscribe = lambda *_: ready.set()
        client.on_message = lambda _client, _userdata, message: messages.append(message)
        client.connect("127.0.0.1", port)
        client.loop_start()
        self.cleanup.callback(client.loop_stop)
        self.cleanup.callback(client.disconnect)
        wait_until(ready.is_set, f"an MQTT connection to port {port}")
        return client, messages


@contextmanager
def create_temporary_sandbox() -> Iterator[Sandbox]:
    """For use outside pytest. The directory is kept if an exception is raised."""
    directory = Path(tempfile.mkdtemp(prefix="reticent-"))
    try:
        with ExitStack() as cleanup:
            yield Sandbox(directory, cleanup)
    except BaseException:
        print(f"The logs are in {directory}", file=sys.stderr)
        raise
    shutil.rmtree(directory)
