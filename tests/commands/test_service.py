"""`tinyflow service`. The service managers are stand-ins that write down how they were called."""

import os
import plistlib
import re
import shlex
import shutil
import signal
import socket
import tempfile

import pytest
from conftest import TINYFLOW, wait_until


@pytest.fixture
def calls(home):
    for name in ("systemctl", "launchctl"):
        home.write(f"bin/{name}", '#!/bin/sh\necho "$@" >> calls\necho "$REFUSAL" >&2\n[ -z "$REFUSAL" ]\n').chmod(
            0o755
        )
    home.env |= {"PATH": f"{home.path / 'bin'}:{home.env['PATH']}", "HOME": str(home.path), "XDG_CONFIG_HOME": ""}
    return home.write("calls", "")


def service(home, *arguments, manager="systemd", **options):
    return home.cli("service", *arguments, "--manager", manager, **options)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("folder", ["plain", 'my 100% "own" $HOME\'s é\\'])
def test_systemd_accepts_the_unit(home, folder):
    home.env |= {"TINYFLOW_HOME": str(home.path / folder), "XDG_RUNTIME_DIR": str(home.path)}
    unit = home.write("tinyflow.service", service(home, "install", "--print").stdout)
    done = home.run("systemd-analyze", "--user", "verify", str(unit))
    assert done.stdout + done.stderr == ""
    home.env["SYSTEMD_LOG_LEVEL"] = "debug"
    understood = home.run("systemd-analyze", "--user", "verify", str(unit)).stdout
    assert f"WorkingDirectory: {home.path / folder}\n" in understood
    assert "KillMode: process" in understood


def test_the_units_command_reports_to_the_watchdog(home):
    command = re.search("^ExecStart=(.*)", service(home, "install", "--print").stdout, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        home.env["NOTIFY_SOCKET"] = f"{folder}/notify"
        manager.bind(home.env["NOTIFY_SOCKET"])
        manager.settimeout(60)
        home.start(*shlex.split(command))
        assert [manager.recv(100), manager.recv(100)] == [b"READY=1", b"WATCHDOG=1"]


def test_install_and_uninstall(home, calls):
    unit = home.path / ".config/systemd/user/tinyflow.service"
    printed = service(home, "install", "--print").stdout
    assert not unit.exists()
    assert "enable-linger" in service(home, "install").stderr
    assert unit.read_text() == printed
    service(home, "uninstall")
    assert not unit.exists()
    steps = ["daemon-reload", *(f"{verb} tinyflow.service" for verb in ("enable", "restart", "disable --now"))]
    assert calls.read_text().splitlines() == [f"--user {step}" for step in steps]


def test_a_different_unit_is_replaced_only_when_asked(home, calls):
    unit = home.write(".config/systemd/user/tinyflow.service", "mine")
    assert "--force" in service(home, "install", status=1).stderr
    assert unit.read_text() == "mine"
    assert "Start it with: systemctl" in service(home, "install", "--force", "--no-start").stderr
    assert ("ExecStart" in unit.read_text(), calls.read_text()) == (True, "")


def test_a_manager_that_refuses_is_quoted(home, calls):
    home.env |= {"REFUSAL": "Failed to connect to bus", "TINYFLOW__CORE__PARALLELISM": "2"}
    said = service(home, "install", status=1).stderr
    assert "Failed to connect to bus" in said
    assert "does not get this shell's TINYFLOW__CORE__PARALLELISM" in said


def test_a_restart_of_the_agents_command_leaves_a_task_running(home, calls):
    service(home, "install", manager="launchd")
    file = home.path / "Library/LaunchAgents/local.tinyflow.plist"
    agent = plistlib.loads(file.read_bytes())
    assert calls.read_text() == f"bootstrap gui/{os.getuid()} {file}\n"
    assert agent["ProgramArguments"] == [TINYFLOW, "--home", str(home.path), "scheduler"]
    job = "@yearly echo >> starts; until [ -e go ]; do sleep 0.02; done"
    home.cli("crontab", "import", "-", stdin=f"HOME={home.path}\n{job}\n")
    run = (engine := home.engine()).trigger(engine.dags()[0])
    first = home.start(*agent["ProgramArguments"])
    try:
        wait_until((home.path / "starts").exists)
        first.send_signal(signal.SIGTERM)
        assert first.wait() == 0
        home.start(*agent["ProgramArguments"])
    finally:
        (home.path / "go").touch()
    wait_until(lambda: run.refresh().state == "success")
    assert (home.path / "starts").read_text() == "\n"
