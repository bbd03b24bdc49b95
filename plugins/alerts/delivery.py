"""Takes letters to their channels, and sends the heartbeat. All of it may block, so none runs in a scheduler's loop."""

from __future__ import annotations

import html
import os
import random
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinyflow import Engine, EngineClient, Lock, TaskService, TinyflowError, from_timestamp, log
from tinyflow_plugins.alerts import outbox
from tinyflow_plugins.alerts.outbox import Letter
from tinyflow_plugins.alerts.rules import HEARTBEAT_TOPIC, Rules
from tinyflow_plugins.connections.sensitive import masked


def _request(method: str, url: str, timeout: float, **content: Any) -> None:
    """No error names the URL, which is often all that it takes to post there."""
    import requests

    from tinyflow_hooks.http import HttpHook

    class Bare(HttpHook):
        default_conn_name = ""  # The host and login of http_default have nothing to do with this URL.

    # A redirected POST would arrive as a GET, without the alert.
    options = {"timeout": timeout, "retries": 0, "check_response": False, "allow_redirects": method == "GET"}
    try:
        with Bare(method, http_conn_id="").run(url, extra_options=options, stream=True, **content) as answer:
            if answer.status_code >= 300:
                raise TinyflowError(f"the server answered {answer.status_code} {answer.reason}")
    except (requests.RequestException, ValueError) as error:
        raise TinyflowError(f"the server could not be reached ({type(error).__name__})") from None


def _email(letter: Letter, rules: Rules) -> None:
    from tinyflow_hooks.smtp import send_notice

    headers = {"Auto-Submitted": "auto-generated", "X-Tinyflow-Alert": letter.id}
    body = f"<pre>{html.escape(letter.body)}</pre>"
    # As one text, because `to` was split at every comma, even one inside a quoted name.
    send_notice(_address(letter, rules), letter.subject, body, custom_headers=headers)


def _webhook(letter: Letter, rules: Rules) -> None:
    data = {name: getattr(letter, name) for name in ("id", "event", "dag_id", "run_id", "subject", "body")}
    # Chat services show "text", in which <!channel> and the like would be commands.
    data["text"] = html.escape(f"{letter.subject}\n{letter.body}", quote=False)
    _request("POST", rules.webhook, rules.timeout, json=data | {"time": from_timestamp(letter.created).isoformat()})


def _command(letter: Letter, rules: Rules) -> None:
    names = ("id", "event", "dag_id", "run_id", "subject")
    facts = {f"TINYFLOW_ALERT_{name.upper()}": getattr(letter, name).replace("\0", "")[:1000] for name in names}
    # Files, not pipes, so that a child which it leaves behind holds nothing up.
    with tempfile.TemporaryFile() as body, tempfile.TemporaryFile() as output:
        os.pwrite(body.fileno(), letter.body.encode(errors="replace"), 0)
        files: dict[str, Any] = {"stdin": body, "stdout": output, "stderr": output, "cwd": rules.settings.home}
        with subprocess.Popen(rules.command, shell=True, env=os.environ | facts, start_new_session=True, **files) as sh:
            try:
                status = sh.wait(rules.timeout)
            except subprocess.TimeoutExpired:
                os.killpg(sh.pid, signal.SIGKILL)
                raise TinyflowError(f"the command took over {rules.timeout:g} s, which is [alerts] timeout") from None
        if status:
            output.seek(0)
            raise TinyflowError(f"the command exited with {status}. {output.read(1 << 20).decode(errors='replace')}")


_CHANNELS = {"email": _email, "webhook": _webhook, "command": _command}


class _Failure(NamedTuple):
    error: str  # Masked, and on one line.
    missed: Sequence[str] = ()  # If a mail has reached some of its recipients, the others.


def _failure_of(engine: Engine, send: Callable[[], None]) -> _Failure | None:
    with EngineClient(engine.settings, TaskService(engine).answer).current():
        try:
            send()
        except Exception as error:
            from tinyflow_hooks.smtp import PartlyDelivered

            text = " ".join(masked(str(error) or type(error).__name__).split())[:500]
            return _Failure(text, error.missed if isinstance(error, PartlyDelivered) else ())
    return None


def _address(letter: Letter, rules: Rules) -> str:
    return ", ".join(letter.to) or str(getattr(rules, letter.channel))


def _send(engine: Engine, letter: Letter) -> _Failure | None:
    rules = Rules(engine.settings, letter.dag_id)
    if not _address(letter, rules):
        return _Failure(f"[alerts] {letter.channel} is not set, or has a mistake in it")
    return _failure_of(engine, lambda: _CHANNELS[letter.channel](letter, rules))


def runner(engine: Engine, letter: Letter) -> str:
    """Send a letter once. Gives the error, if there is one."""
    failure = _send(engine, letter)
    return failure.error if failure else ""


def deliver(engine: Engine, wait: bool = False) -> None:
    """Send the letters that are due, oldest first. One process at a time does, and a crash can only repeat one."""
    lock, down = Lock(engine.settings.run_folder / "alerts"), dict[tuple[str, str], _Failure]()
    try:
        keys = outbox.due_keys(engine) if lock.acquire(wait) else []
        for letter in filter(None, (outbox.fetch(engine, key) for key in keys)):
            # An address that has just failed is not tried again in this round, so that it cannot hold up the others.
            address = letter.channel, _address(letter, Rules(engine.settings, letter.dag_id))
            failure = down.get(address) or _send(engine, letter)
            if not failure:
                outbox.settle(engine, letter)
                continue
            if address not in down:
                log.warning("Could not send %r by %s: %s", letter.subject, letter.channel, failure.error)
            if not failure.missed:  # Otherwise the channel works, and the other recipients must get the next letter.
                down[address] = failure
            outbox.settle(engine, letter, _put_off(letter, failure, engine.clock()))
    finally:
        lock.close()


def _put_off(letter: Letter, failure: _Failure, now: float) -> Letter:
    """The waits vary, so that a letter which is always refused is not always ahead of the rest."""
    wait = min(30 * 2 ** min(letter.attempts, 10), outbox.LONGEST_WAIT) * random.uniform(0.8, 1)
    to = failure.missed or letter.to
    return letter._replace(due=now + wait, attempts=letter.attempts + 1, error=failure.error, to=to)


def ping(engine: Engine) -> str:
    rules = Rules(engine.settings)
    failure = _failure_of(engine, lambda: _request("GET", rules.heartbeat_url, rules.timeout))
    return failure.error if failure else ""


def beat(engine: Engine) -> None:
    """Tell the outside monitor that we are alive. Only a change in how that goes is written down."""
    problem = f"The heartbeat is not getting through: {error}" if (error := ping(engine)) else None
    if problem != engine.notes(HEARTBEAT_TOPIC).get("problem"):
        engine.set_note(HEARTBEAT_TOPIC, "problem", problem)
        log.warning("%s", problem or "The heartbeat is getting through again.")
