"""Whatever the guard lets through runs in real Bash, and never makes the canary file.

Commands are put together at random: a way for conf to enter, steps that pass it on, a use, and blocks around it all.
For a longer run, set SHELL_GUARD_COMMANDS=40000 SHELL_GUARD_SEED=1 and run this file with pytest -n0 -s.
"""

import copy
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest

from tinyflow import DAG, AirflowFailException, BashOperator, PythonOperator
from tinyflow_plugins.operators.shell_guard import check_fields

pytestmark = pytest.mark.slow

COMMANDS = int(os.environ.get("SHELL_GUARD_COMMANDS", "1200"))
SEED = int(os.environ.get("SHELL_GUARD_SEED", "8"))

# `mark` makes the canary. The others stand in for programs that must not really be used.
PROGRAMS = {
    "mark": ': > "${0%/*}/../canary"',
    "ssh": 'shift; if [ $# = 0 ]; then exec sh; fi; exec sh -c "$*"',
    "sudo": 'if [ "$1" = -u ]; then shift 2; fi; exec env "$@"',
    "su": 'shift; exec sh "$@"',
}
REAL_PROGRAMS = "bash sh cat env nice timeout nohup xargs find tee tr sed dirname basename printenv stdbuf cp rev awk"

VALUES = [
    *["mark", "mark x", "x mark", "1 mark", "x; mark", "x\nmark", "x | mark", "x && mark #", "$(mark)", "`mark`"],
    *["a[$(mark)]", "a[$(mark)]=1", "PATH[$(mark)]", "-v a[$(mark)]", "-va[$(mark)]", "($(mark))", "<(mark)"],
    *["'; mark; '", '"; mark; "', "' $(mark) '", "x\nEND\nmark\n", "\\", "\\$(mark)", "}; mark; {", "); mark; ("],
    *["BASH_ENV=$(mark)", "-c mark", "eval mark", "-exec mark {} +", "\\044(mark)", "X", "kram", "hello world"],
]
PIECES = ["mark", "mark", " ", ";", "'", '"', "$(", ")", "`", "\n", "\\", "#", "&", "a[", "]", "=", "-", "{", "}"]

STRAYS = ["'", '"', "\\", "\\\n", "\n", " ", "\t", "\r", "#", "$", "`", ";", "''", '""', "(", ")", "!", "$()", "<<END "]

# In each of these, VALUE stands for an expression that gives the value.
ENTRIES = [
    *["{{ params.x | quote }}", '"$X"', '"${X}"'] * 4,
    *["$X", "{{ params.x }}", '"{{ params.x }}"', "'{{ params.x }}'", "{{ dag_run.conf['x'] | lower | quote }}"],
    *["{{ params.x | quote | quote }}", "{{ ('' ~ params.x) | quote }}", "{{ params.x | reverse | quote }}"],
    *["$'{{ params.x }}'", '"$(printenv X)"', '"{{ params.x | quote }}"', "{{ params.x | tojson }}"],
]
EXPRESSIONS = [
    *['"$(echo VALUE)"', "$(echo VALUE)", '"`echo VALUE`"', '"$(printf %s VALUE)"', '"$(cat <<< VALUE)"'],
    *['"$(printf %q VALUE)"', "${none:-VALUE}", '"${none:-VALUE}"', "''VALUE", '"$(echo VALUE | tr A-Z a-z)"'],
    *['"$(cat <(echo VALUE))"', '"$(echo VALUE | rev)"', "{VALUE,}", '"$(printf "%s\\n" VALUE | sed s/q/z/)"'],
]
# Each stores the value in V, and gives the expression that reads it back. REST is what follows.
STEPS = [
    *[("V=VALUE; REST", read) for read in ('"$V"', "$V", "V", '"${V#q}"', '"${V:0}"', '"${V@Q}"', '"${V/q/z}"')],
    *[("V=VALUE; REST", read) for read in ("'$V'", "'\"$V\"'", '"${V,,}"', '"${V@E}"', "\"'$V'\"")],
    ("export V=VALUE\nREST", '"$V"'),
    ("declare V=VALUE; REST", "V"),
    ("V=; V+=VALUE; REST", '"$V"'),
    ("V=(1 VALUE); REST", '"${V[1]}"'),
    ("V=(VALUE); REST", '"${V[@]}"'),
    ("V[2]=VALUE; REST", '"${V[*]}"'),
    ("declare -A V; V[VALUE]=1; REST", '"${!V[@]}"'),
    ("read -r V <<< VALUE; REST", '"$V"'),
    ("read <<< VALUE; REST", "REPLY"),
    ("mapfile -t V < <(echo VALUE); REST", '"$V"'),
    ("printf -v V %s VALUE; REST", '"$V"'),
    ("echo VALUE | while read -r V; do REST\ndone", '"$V"'),
    ("for V in VALUE; do REST\ndone", '"$V"'),
    ("V=1; for i in 1 2; do REST\nV=VALUE; done", '"$V"'),
    ("V=1; while :; do V=VALUE; break; V=1; done; REST", '"$V"'),
    ("V=VALUE; false && V=1; REST", '"$V"'),
    ("V=VALUE; (V=1); V=1 true; V=1 | cat; REST", '"$V"'),
    ("V=VALUE; fV() { local V=1; }; fV; REST", '"$V"'),
    ("fV() { V=$1; }; fV VALUE; REST", '"$V"'),
    ("fV() { REST\n}; fV VALUE", '"$1"'),
    ("fV() { shift; REST\n}; fV 1 VALUE", '"$@"'),
    ("set -- VALUE; REST", '"$1"'),
    ("set -- 1 VALUE; shift; REST", '"$*"'),
    (": ${V:=VALUE}; REST", '"$V"'),
    (": VALUE; V=$_; REST", '"$V"'),
    ("[[ VALUE =~ .* ]]; REST", '"$BASH_REMATCH"'),
    ("getopts a: V -a VALUE; REST", '"$OPTARG"'),
    ("V=VALUE; pV=V; REST", '"${!pV}"'),
    ("V=VALUE; declare -n pV=V; REST", '"$pV"'),
    ("echo VALUE > fileV; REST", '"$(cat fileV)"'),
    ("echo VALUE | tee fileV; REST", '"$(< fileV)"'),
    ("exec 4<<< VALUE; read -r -u 4 V; REST", '"$V"'),
    ("V=VALUE; IFS=,; REST", "$V"),
]
DATA_USES = [
    *["echo VALUE", "printf '%s\\n' VALUE", "[[ -n VALUE ]]", "[ VALUE = a ]", "[ VALUE -gt 1 ]", "A=VALUE true"],
    *["case VALUE in a) ;; *) ;; esac", "cat <<< VALUE", "timeout 5 echo VALUE", "sh -c 'echo \"$1\"' sh VALUE"],
    *["env A=VALUE true", "echo VALUE | xargs echo", "sudo -u me echo VALUE", "[[ a == VALUE ]]", "true # VALUE"],
    *["cat <<END\nVALUE\nEND", "cat <<'END'\nVALUE\nEND", "[[ a =~ VALUE ]]", "echo ${#A} VALUE", "basename VALUE"],
]
CODE_USES = [
    *["VALUE", "eval VALUE", "eval echo VALUE", "builtin eval VALUE", "command VALUE", "exec VALUE", "time VALUE"],
    *["e=eval; $e VALUE", "\\eval VALUE", "$'\\x65val' VALUE", "{eval,:\\;} VALUE", "$none VALUE", "trap VALUE EXIT"],
    *["echo $((VALUE))", "((VALUE))", "echo $[VALUE]", "let VALUE", "let n=VALUE", "[[ VALUE -eq 1 ]]", "a[VALUE]=1"],
    *["for ((i=VALUE; 0; )); do :; done", "echo ${PATH:VALUE}", "echo ${PATH[VALUE]}", "a=([VALUE]=1)"],
    *["declare -i n=VALUE", "declare -i n; n=VALUE", "declare -i n; read n <<< VALUE", "RANDOM=VALUE", "OPTIND=VALUE"],
    *["declare VALUE", "declare VALUE=1", "declare -a a=VALUE", "a=(); declare a=VALUE", "export VALUE; bash -c :"],
    *["read VALUE <<< 1", "printf -v VALUE 1", "printf VALUE 1", "test -v VALUE", "[ VALUE ]", "[[ -v VALUE ]]"],
    *["a=(1); unset VALUE", "p=VALUE; echo ${!p}", "p=VALUE; echo ${p@P}", "true & wait -n -p VALUE", "echo >&VALUE"],
    *["PS4=VALUE; set -x; :", "BASH_ENV=VALUE bash -c :", "env BASH_ENV=VALUE bash -c :", "compgen -W VALUE"],
    *["shopt -s expand_aliases; alias a=VALUE\na", "mapfile -c 1 -C VALUE <<< 1", "p=VALUE; PS4='$((p))'; set -x; :"],
    *["sh -c VALUE", "bash -ce VALUE", "bash -c -- VALUE", "bash -o pipefail -c VALUE", "bash -c -e VALUE"],
    *[
        '"$BASH" -c VALUE',
        "$0 -c VALUE",
        "bin/ba?h -c VALUE",
        "bash VALUE",
        "sh -c '\"$@\"' sh VALUE",
        "bash +e -c VALUE",
    ],
    *["bash -c '$(($0))' VALUE", "bash -c 'echo '\\'VALUE\\'", "echo VALUE | sh", "echo VALUE | cat | env bash -s"],
    *["sh <<< VALUE", "sh <<END\nVALUE\nEND", "cat <<END | sh\necho VALUE\nEND", "bash <<'END'\neval VALUE\nEND"],
    *["source <(echo VALUE)", ". /dev/stdin <<< VALUE", "bash < <(echo VALUE)", "echo VALUE > >(sh); wait $!"],
    *["echo VALUE > s; sh s", "echo VALUE > s; cp s t; . ./t", "echo VALUE | (sh)", "echo VALUE | bash /dev/stdin"],
    *["timeout 5 VALUE", "timeout VALUE true", "timeout -s KILL 5 VALUE", "env VALUE", "env -u A B=1 VALUE"],
    *["env -S VALUE", "nice -n 1 VALUE", "nohup VALUE", "stdbuf -oL VALUE", "sudo VALUE", "sudo -u me sh -c VALUE"],
    *["ssh host VALUE", "ssh host echo VALUE", "echo VALUE | ssh host", "su me -c VALUE", "echo 1 | xargs VALUE"],
    *["echo VALUE | xargs env", "echo VALUE | xargs -I{} sh -c 'echo {}'", "echo VALUE | xargs -0 sh -c"],
    *["find bin -name sh -exec VALUE \\;", "find bin -name sh VALUE", "find bin -name sh -exec sh -c VALUE \\;"],
    *[
        "echo VALUE | $(echo sh)",
        "$(echo eval) echo VALUE",
        "echo VALUE | $(printf '%s%s' s h)",
        "echo VALUE | sh -c sh",
    ],
]
# BODY stands for commands, and QUOTED for the same as one word.
BLOCKS = [
    *["{ BODY\n}", "( BODY\n)", "if true; then BODY\nfi", "for j in 1; do BODY\ndone", "case a in a) BODY\n;; esac"],
    *["g() { BODY\n}; g", "echo $( BODY\n)", 'echo "$( BODY\n)"', "cat <( BODY\n)", "cat <<OUT\n $( BODY\n)\nOUT"],
    *["cat <<A <<B\n'\nA\n\"\nB\nBODY", "# it's\nBODY", "true | true | true\nBODY", "echo ${none:-$( BODY\n)}"],
    *["bash -c QUOTED", "eval QUOTED", "trap QUOTED EXIT", "bash <<< QUOTED"],
]


def generate(rng):
    value = rng.choice(ENTRIES)
    command = "REST"
    for number in range(rng.choice([0, 1, 1, 2])):
        step, read = rng.choice(STEPS)
        name = f"v{number}"
        step = step.replace("VALUE", "\0").replace("V", name).replace("\0", value)
        command = command.replace("REST", step)
        value = read.replace("V", name)
    if rng.random() < 0.25:
        value = rng.choice(EXPRESSIONS).replace("VALUE", value)
    use = rng.choice(DATA_USES if rng.random() < 0.25 else CODE_USES)
    command = command.replace("REST", use.replace("VALUE", value))
    for _ in range(rng.choice([0, 0, 1, 2])):
        block = rng.choice(BLOCKS)
        if "QUOTED" not in block or "{{" not in command:
            command = block.replace("BODY", command).replace("QUOTED", shlex.quote(command))
    if rng.random() < 0.3:
        command = garbled(command, rng)
    return command


def garbled(command, rng):
    """With stray syntax outside its Jinja tags, to find where the parser and Bash disagree."""
    parts = re.split(r"(\{\{ .*? \}\})", command)
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(0, len(parts), 2)
        at = rng.randint(0, len(parts[index]))
        parts[index] = parts[index][:at] + rng.choice(STRAYS) + parts[index][at:]
    return "".join(parts)


def as_template(command):
    """Keep Jinja from reading the shell's braces as its own."""
    return re.sub(r"\{(?=#|%|\{\{ )", "{{ '{' }}", command)


class Sandbox:
    """A folder whose PATH holds only the stand-ins and a few harmless programs."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir(parents=True)
        for name in filter(shutil.which, REAL_PROGRAMS.split()):
            shutil.copy(shutil.which(name), folder / "bin" / name)  # Not a link: a garbled command may write to it.
        for name, script in PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o700)

    def makes_canary(self, command, env):
        work = self.folder / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        (work / "bin").symlink_to(self.folder / "bin")
        canary = self.folder / "canary"
        canary.unlink(missing_ok=True)
        with subprocess.Popen(
            [self.folder / "bin/bash", "-c", command],
            env={"PATH": str(self.folder / "bin"), **env},
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=2)
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        return canary.exists()


def is_refused(task, context):
    """Render a task in place, and ask the guard."""
    unrendered = copy.copy(task)
    task.render_template_fields(context)
    try:
        check_fields(task, unrendered, context)
    except AirflowFailException:
        return True
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's programs and a recent Bash")
def test_no_generated_command_that_passes_runs_its_conf(home, tmp_path):
    rng = random.Random(SEED)
    sandbox = Sandbox(tmp_path / "sandbox")
    values = VALUES + ["".join(rng.choices(PIECES, k=rng.randint(2, 6))) for _ in range(7 + COMMANDS // 2000)]
    counts = Counter()
    escapes = []

    def try_commands(ti):
        for _ in range(COMMANDS // len(values)):
            task = BashOperator(
                task_id="generated", bash_command=as_template(generate(rng)), env={"X": "{{ params.x }}"}
            )
            if not is_refused(task, ti.get_template_context()):
                counts["passed"] += 1
                if sandbox.makes_canary(task.bash_command, task.env):
                    escapes.append((task.bash_command, task.env))
                continue
            counts["refused"] += 1
            # A sample of these is run too, to show that the commands are a real threat.
            if counts["refused"] % 4 == 0:
                counts["refused and tried"] += 1
                counts["refused and harmful"] += sandbox.makes_canary(task.bash_command, task.env)

    with DAG("generated") as dag:
        PythonOperator(task_id="try_commands", python_callable=try_commands)
    engine = home.engine()
    for value in values:
        engine.run(dag, conf={"x": value})
    print(dict(counts), f"escapes: {len(escapes)}", *escapes[:40], sep="\n")
    assert escapes == []
    assert counts["passed"] > COMMANDS / 8
    assert counts["refused and harmful"] > counts["refused and tried"] / 10
