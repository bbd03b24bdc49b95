"""What each service manager needs in order to keep a scheduler running."""

from __future__ import annotations

import os
import plistlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tinyflow import TinyflowError


@dataclass
class Service:
    """A scheduler as a service. Each subclass writes it down for one service manager."""

    name: str
    home: Path = Path()
    command: Sequence[str] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def start_commands(self) -> list[list[str]]:
        """What starts the service now and at each login or boot."""
        raise NotImplementedError

    def stop_command(self) -> list[str]:
        raise NotImplementedError

    def advice(self) -> str:
        raise NotImplementedError


_UNIT = """\
[Unit]
Description=tinyflow scheduler for {home}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
WorkingDirectory={home}/
Environment={env}
Restart=always
RestartSec=2
# The scheduler's loop reports in; if it freezes, it is restarted.
WatchdogSec=120
# Only the scheduler is stopped. Running tasks go on, and the next scheduler records how they end.
KillMode=process
# A task that is killed for its memory does not take the scheduler with it.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _quote(word: str) -> str:
    """One word of a unit file, in which % would start a specifier."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w/.:=+-]+", word):
        return word
    escaped = re.sub(r'["\\]', r"\\\g<0>", word)
    return f'"{escaped}"'


class SystemdUnit(Service):
    @property
    def path(self) -> Path:
        config_folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return Path(config_folder, "systemd/user", self._unit)

    @property
    def _unit(self) -> str:
        return f"{self.name}.service"

    def text(self) -> str:
        program, *arguments = self.command
        if re.search(r"""["'\\]""", program):
            raise TinyflowError(f"systemd runs no program with a quote or backslash in its path. Move {program}.")
        arguments = [word.replace("$", "$$") for word in arguments]  # systemd expands variables only in these.
        return _UNIT.format(
            home=str(self.home).replace("%", "%%"),
            command=" ".join(map(_quote, [program, *arguments])),
            env=" ".join(_quote(f"{name}={value}") for name, value in self.env.items()),
        )

    def start_commands(self) -> list[list[str]]:
        steps = (["daemon-reload"], ["enable", self._unit], ["restart", self._unit])
        return [["systemctl", "--user", *step] for step in steps]

    def stop_command(self) -> list[str]:
        return ["systemctl", "--user", "disable", "--now", self._unit]

    def advice(self) -> str:
        return (
            f"Its log: journalctl --user -u {self.name}\n"
            "To have it run from boot and while you are logged out, as cron does: loginctl enable-linger"
        )


class LaunchdAgent(Service):
    @property
    def path(self) -> Path:
        return Path.home() / "Library/LaunchAgents" / f"{self._label}.plist"

    @property
    def _label(self) -> str:
        return f"local.{self.name}"

    @property
    def _log(self) -> Path:
        return Path.home() / "Library/Logs" / f"{self.name}.log"

    def text(self) -> str:
        agent = {
            "Label": self._label,
            "ProgramArguments": list(self.command),
            "WorkingDirectory": str(self.home),
            "EnvironmentVariables": self.env,
            "RunAtLoad": True,
            "KeepAlive": True,
            "AbandonProcessGroup": True,  # Running tasks outlive a restart.
            "StandardErrorPath": str(self._log),
        }
        return plistlib.dumps(agent, sort_keys=False).decode()

    def start_commands(self) -> list[list[str]]:
        return [["launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.path)]]

    def stop_command(self) -> list[str]:
        return ["launchctl", "bootout", f"gui/{os.getuid()}/{self._label}"]

    def advice(self) -> str:
        return f"It runs while you are logged in. Its log: {self._log}"


MANAGERS: dict[str, type[Service]] = {"systemd": SystemdUnit, "launchd": LaunchdAgent}
