"""What cron gives a command to run in: a user, and a few variables that owe nothing to any terminal."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tinyflow import AirflowException

_SYSTEM_FILES = ("/etc/environment", "/etc/default/locale")  # Cron reads them through PAM.
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export )?(\w+)=(["']?)([^#\n]*?)\2(?:#.*)?$""", re.MULTILINE)


def account_of(user: str | None) -> pwd.struct_passwd:
    """The account that a job runs as: that of `user`, or else this process's."""
    try:
        account = pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())
    except KeyError:
        if user:
            raise AirflowException(f"There is no user {user!r} on this machine.") from None
        # A container may run under a number that has no account.
        return pwd.struct_passwd((str(os.getuid()), "", os.getuid(), os.getgid(), "", os.environ.get("HOME", "/"), ""))
    if os.getuid() not in (0, account.pw_uid):
        raise AirflowException(f"Only root can run a job as {user!r}. Use tinyflow as root, or as that user.")
    return account


def cron_environment(account: pwd.struct_passwd, given: Mapping[str, str]) -> dict[str, str]:
    system: dict[str, str] = {}
    for path in _SYSTEM_FILES:
        with suppress(OSError):
            system |= {name: value for name, _, value in _ASSIGNMENT.findall(os.fsdecode(Path(path).read_bytes()))}
    defaults = {"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin", "HOME": account.pw_dir}
    return {**system, **defaults, **given, "LOGNAME": account.pw_name}
