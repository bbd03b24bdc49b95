"""The programs that run a command given in their arguments, and how each finds it."""

from __future__ import annotations

from dataclasses import dataclass

from tinyflow_plugins.operators.shell_guard.options import OptionSyntax


@dataclass(frozen=True)
class Wrapper(OptionSyntax):
    leading: int = 0  # How many operands come before the command.
    code: str = ""  # The options whose value is shell code or a program.
    joins: bool = False  # It joins the command's words and gives them to a shell.


_SWITCH_USER = Wrapper(
    valued="-c --command --session-command -s --shell -g --group -G -u --user -w",
    flags="- -l --login -m -p -f -P --preserve-environment",
    code="-c --command --session-command",
    leading=1,
)
_CONTAINER_EXEC = Wrapper(
    valued="-e --env --env-file -u --user -w --workdir",
    flags="-d -i -t -T --detach --interactive --tty --privileged",
    leading=1,
)
_CONDA_RUN = Wrapper(valued="-n --name -p --prefix --cwd", flags="--no-capture-output --live-stream -v")
_TIMEOUT = Wrapper(valued="-k --kill-after -s --signal", flags="--preserve-status --foreground -v --verbose", leading=1)
_PLAIN = "nohup busybox toybox unbuffer chronic eatmydata fakeroot valgrind proxychains torsocks caffeinate".split()

WRAPPERS: dict[str, Wrapper] = {
    **dict.fromkeys(_PLAIN, Wrapper()),
    **dict.fromkeys("tini dumb-init pkexec setpriv prlimit numactl firejail systemd-run xvfb-run".split(), Wrapper()),
    **dict.fromkeys("linux32 linux64 ltrace nsenter rlwrap cpulimit ssh-agent dbus-run-session".split(), Wrapper()),
    **dict.fromkeys("chroot gosu su-exec setuidgid setarch faketime".split(), Wrapper(leading=1)),
    **dict.fromkeys(["poetry run", "pipenv run", "pdm run", "hatch run", "bundle exec"], Wrapper()),
    **dict.fromkeys(["conda run", "mamba run", "micromamba run"], _CONDA_RUN),
    **dict.fromkeys(["docker exec", "podman exec"], _CONTAINER_EXEC),
    **dict.fromkeys(["timeout", "gtimeout"], _TIMEOUT),
    **dict.fromkeys(["su", "runuser"], _SWITCH_USER),
    "chrt": Wrapper(flags="-b -f -i -o -r", leading=1),
    "doas": Wrapper(valued="-u -C", flags="-n -s"),
    "env": Wrapper(
        valued="-u --unset -C --chdir -S --split-string -a --argv0",
        flags="- -i --ignore-environment -0 -v",
        code="-S --split-string",
    ),
    "flock": Wrapper(
        valued="-w --wait --timeout -E -c --command",
        flags="-s -x -e -n -o -u -F --nonblock --shared --exclusive",
        code="-c --command",
        leading=1,
    ),
    "ionice": Wrapper(valued="-c --class -n --classdata", flags="-t"),
    "nice": Wrapper(valued="-n --adjustment", flags="-0 -1 -2 -3 -4 -5 -6 -7 -8 -9"),
    "script": Wrapper(valued="-c --command", flags="-a -e -f -q", code="-c --command", leading=1),
    "setsid": Wrapper(flags="-c -f -w --fork --wait"),
    "sg": Wrapper(valued="-c", code="-c", leading=1, joins=True),
    "ssh": Wrapper(
        valued="-B -b -c -D -E -e -F -I -i -J -L -l -m -O -o -P -p -Q -R -S -W -w",
        flags="-4 -6 -A -a -C -f -G -g -K -k -M -N -n -q -s -T -t -V -v -X -x -Y -y",
        leading=1,
        joins=True,
    ),
    "sshpass": Wrapper(valued="-p -f -d -P", flags="-e -v"),
    "stdbuf": Wrapper(valued="-i -o -e --input --output --error"),
    "strace": Wrapper(valued="-e -o -p -s", flags="-c -f -t"),
    "sudo": Wrapper(
        valued="-u --user -g --group -h --host -p --prompt -C -D --chdir -R -r -t -T -U",
        flags="-A -b -E -H -i -k -n -P -S -s --login --shell --preserve-env --non-interactive --set-home",
    ),
    "taskset": Wrapper(flags="-a -c --cpu-list", leading=1),
    "time": Wrapper(valued="-f --format -o --output", flags="-a -p -v --verbose"),
    "unshare": Wrapper(flags="-f -i -m -n -p -r -u -U"),
    "uv run": Wrapper(
        valued="-p --python --with --project --directory --extra --group --env-file -m",
        flags="-q --frozen --locked --no-sync --no-dev --no-project",
    ),
    "watch": Wrapper(valued="-n --interval", flags="-b -c -d -e -g -p -t -x", joins=True),
}

# The options of other common programs whose value is run.
CODE_OPTIONS: dict[str, tuple[str, ...]] = {
    "docker": ("--entrypoint", "--health-cmd"),
    "gcloud": ("--command",),
    "git": ("--upload-pack", "--receive-pack", "--exec"),
    "rsync": ("-e", "--rsh", "--rsync-path"),
    "scp": ("-S",),
    "sort": ("--compress-program",),
    "split": ("--filter",),
    "tar": ("-I", "--use-compress-program", "--to-command", "--checkpoint-action", "--rsh-command", "--info-script"),
}
