"""The listening socket, the server on it, and the process that keeps that server apart from a scheduler."""

from __future__ import annotations

import ipaddress
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Self
from urllib.parse import urlencode, urlsplit

from tinyflow import LOG_FORMAT, Engine, Settings, TinyflowError, log

_DISCOVERY_SECONDS = 5


def access_token(engine: Engine) -> str:
    """`[webserver] token`, else a random one that is made once and stored where only its owner can read it."""
    configured = engine.settings.get("webserver", "token")
    if configured:
        return str(configured)
    path = engine.settings.run_folder / "web.token"
    with engine.transaction(wake=False):  # So that two servers that start together agree.
        path.touch(0o600)
        if not path.read_text().strip():
            path.write_text(secrets.token_urlsafe(32) + "\n")
        return path.read_text().strip()


def _host_or_default(settings: Settings, host: str | None) -> str:
    return host or str(settings.get("webserver", "host", "127.0.0.1"))


def listen(settings: Settings, host: str | None, port: int | None) -> socket.socket:
    """Open the listening socket. The settings give the host or port that the caller does not."""
    host = _host_or_default(settings, host)
    if port is None:
        port = settings.getint("webserver", "port", 8080)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise TinyflowError(f"Cannot listen on {host} port {port}: {error}. Give another --port or --host.") from None


def announce(engine: Engine, listener: socket.socket) -> None:
    """Print the login link."""
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not address.is_loopback:
        log.warning("Other machines can reach this port, and plain HTTP shows them the token. Put HTTPS in front.")
    if address.is_unspecified or host == "127.0.0.1":
        host = "localhost"
    elif address.version == 6:
        host = f"[{host}]"
    base_url = engine.settings.get("webserver", "base_url", f"http://{host}:{port}").rstrip("/")
    query = urlencode({"token": access_token(engine)})
    print(f"Open {base_url}/login?{query}", file=sys.stderr, flush=True)


def serve(engine: Engine, listener: socket.socket, host: str | None, discover: bool = False) -> None:
    """Answer requests until interrupted. With `discover`, keep the DAGs up to date while no scheduler does."""
    from waitress.server import create_server

    from tinyflow_plugins.web.app import create_app

    app = create_app(engine, _host_or_default(engine.settings, host))
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if discover:
        threading.Thread(target=_discover_forever, args=[engine], daemon=True).start()
    create_server(
        app,
        sockets=[listener],
        threads=8,
        ident="tinyflow",
        url_prefix=urlsplit(engine.settings.get("webserver", "base_url", "")).path.rstrip("/"),
        max_request_body_size=app.config["MAX_CONTENT_LENGTH"],
        max_request_header_size=1 << 16,
        connection_limit=200,
        channel_timeout=30,
        cleanup_interval=5,
    ).run()


def _discover_forever(engine: Engine) -> None:
    while True:
        try:
            if not engine.scheduler_is_alive():
                engine.discover()  # It imports them in child processes.
                engine.recover_orphans()
        except TinyflowError as error:
            log.error("%s", error)
        time.sleep(_DISCOVERY_SECONDS)


class WebProcess:
    """The server in a process of its own, started again if it dies. It ends when this one does, however that is."""

    def __init__(self, settings: Settings, listener: socket.socket, host: str | None) -> None:
        self._listener_fd = listener.fileno()
        self._command = [sys.executable, "-P", "-m", __name__, str(self._listener_fd), host or "", *settings.arguments]
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        # The server reads this pipe as its stdin, and exits when our end of it closes.
        self._read_end, self._write_end = os.pipe()
        self._supervisor.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        os.close(self._write_end)
        self._supervisor.join()
        os.close(self._read_end)

    def _supervise(self) -> None:
        while not self._closing.is_set():
            ended = subprocess.run(self._command, stdin=self._read_end, pass_fds=[self._listener_fd], process_group=0)
            if not self._closing.wait(1):
                log.error("The web server ended with status %s. Starting it again.", ended.returncode)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _main(descriptor: str, host: str, *settings: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(5)  # When the cores are busy, the scheduler comes first.
    logging.basicConfig(format=LOG_FORMAT)
    serve(Engine(Settings(*settings)), socket.socket(fileno=int(descriptor)), host)


if __name__ == "__main__":
    _main(*sys.argv[1:])
