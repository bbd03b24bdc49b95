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


def access_token(engine: Engine) -> str:
    """`[webserver] token`, else a random one that is made once and kept where only its owner can read it."""
    if token := engine.settings.get("webserver", "token"):
        return str(token)
    path = engine.settings.run_folder / "web.token"
    with engine.store.write():  # So that two servers that start together agree.
        path.touch(0o600)
        if not path.read_text().strip():
            path.write_text(secrets.token_urlsafe(32) + "\n")
        return path.read_text().strip()


def listen(settings: Settings, host: str | None, port: int | None) -> socket.socket:
    host = host or settings.get("webserver", "host", "127.0.0.1")
    port = settings.getint("webserver", "port", 8080) if port is None else port
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in str(host) else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise TinyflowError(f"Cannot listen on {host} port {port}: {error}. Give another --port or --host.") from None


def announce(engine: Engine, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not address.is_loopback:
        log.warning("Other machines can reach this port, and plain HTTP shows them the token. Put HTTPS in front.")
    name = "localhost" if address.is_unspecified or host == "127.0.0.1" else f"[{host}]" if ":" in host else host
    base = engine.settings.get("webserver", "base_url", f"http://{name}:{port}").rstrip("/")
    print(f"Open {base}/login?{urlencode({'token': access_token(engine)})}", file=sys.stderr, flush=True)


def serve(engine: Engine, listener: socket.socket, host: str | None, discover: bool = False) -> None:
    """Answer requests until interrupted. With `discover`, keep the DAGs up to date while no scheduler does."""
    from waitress.server import create_server

    from tinyflow_plugins.web.app import create_app

    host = host or engine.settings.get("webserver", "host", "127.0.0.1")
    app = create_app(engine, str(host))
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if discover:
        threading.Thread(target=_keep_discovering, args=[engine], daemon=True).start()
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


def _keep_discovering(engine: Engine) -> None:
    while True:
        try:
            if not engine.scheduler_is_alive():
                engine.discover()  # It imports them in child processes.
                engine.recover_orphans()
        except TinyflowError as error:
            log.error("%s", error)
        time.sleep(5)


class WebProcess:
    """The server in a process of its own, started again if it dies. It ends when this one does, however that is."""

    def __init__(self, settings: Settings, listener: socket.socket, host: str | None) -> None:
        self._socket = listener.fileno()
        self._command = [sys.executable, "-P", "-m", __name__, str(self._socket), host or "", *settings.arguments]
        self._keeper, self._closing = threading.Thread(target=self._keep, daemon=True), threading.Event()

    def __enter__(self) -> Self:
        self._lifeline, self._our_end = os.pipe()
        self._keeper.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        os.close(self._our_end)
        self._keeper.join()
        os.close(self._lifeline)

    def _keep(self) -> None:
        while not self._closing.is_set():
            ended = subprocess.run(self._command, stdin=self._lifeline, pass_fds=[self._socket], process_group=0)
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
