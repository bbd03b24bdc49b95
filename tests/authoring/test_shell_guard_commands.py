"""Commands that the shell guard must refuse, each shown to run its conf in Bash, and ordinary ones that pass."""

import re
import shlex
import sys

import pytest
from test_shell_guard_generated import Sandbox, is_refused

from tinyflow import DAG, BashOperator, PythonOperator, Variable, task

SUBSCRIPT = "a[$(mark)]"
CODE = "true; mark"
WORDS = "mark it"

# In these, Q is the value through the quote filter, BARE is the value as it is, and $X has it from the environment.
HARMFUL = {
    SUBSCRIPT: [
        "N=Q; echo $((N + 1))",
        "N=Q; [[ $N -gt 0 ]]",
        "echo $((X + 1))",
        "A=X; B=A; (( B ))",
        "declare -i n=Q",
        'f() { local -i n; n="$1"; }; f Q',
        'let "n = X"',
        "echo ${PATH:X}",
        "list=(1 2); echo ${list[$X]}",
        'printf -v "$X" 1',
        "read Q <<< 1",
        'test -v "$X"',
        "echo ${!X}",
        "echo ${X@P}",
        'declare -n ref="$X"; echo $ref',
        "for ((i = 0; i < X; i++)); do :; done",
        'N=$(echo "$X" | cat); echo $((N))',
        'echo "$X" > saved; echo $(( $(< saved) ))',
        "V=Q; read V < absent; echo $((V))",
        "PS4='$((X))'; set -x; :",
        'echo >&"$X"',
        "BASH_ARGV0=$X; echo $(($0))",
        "cat <<END\n  $((X))\nEND",
        "cat <<END\n`echo $((X))`\nEND",
        "cat <<END\n END\nQ\nEND",
        "bash -c 'echo $((X))'",
        "env BASH_ENV=Q bash -c :",
    ],
    CODE: [
        'V=Q; eval "echo $V"',
        'trap "echo $X" EXIT',
        "trap 'eval $V' EXIT; V=Q",
        'shopt -s expand_aliases; alias a="$X"\na',
        'bash -ce "BARE"',
        'bash -c -- "$X"',
        "bash -euo pipefail -c Q",
        '"$BASH" -c Q',
        "b''a\\sh -c Q",
        "$(command -v sh) -c Q",
        "cp bin/sh other; ./other -c Q",
        "echo Q | sh",
        "echo Q | s$()sh host",
        "echo Q | tee log | sudo -u me bash -s",
        "bash <<END\n$X\nEND",
        "source <(echo Q)",
        'echo "$X" > script; bash script',
        'exec 3> script; echo "$X" >&3; sh script',
        'echo "$X" > a.txt; for script in *.txt; do sh $script; done',
        'ssh host echo "$X"',
        "ssh $UNSET host Q",
        'su me -c "$X"',
        "echo Q | xargs -I{} sh -c 'echo {}'",
        'find bin/ -name sh -exec sh -c "$X" \\;',
        'a=:; b=:; for i in 1 2 3; do $b echo "$X"; b=$a; a=eval; done',
        'awk "BEGIN { system(\\"$X\\") }"',
    ],
    WORDS: [
        "timeout 10 BARE",
        "env -i PATH=$PATH BARE",
        "nice -n 5 nohup stdbuf -oL $X",
        "sudo -u me BARE",
        "echo 1 | xargs BARE",
        'find bin/ -name sh -exec BARE ";"',
        'retry() { shift; "$@"; }; retry 3 BARE',
        "false && P=echo; $P BARE",
        "bin/BARE",
        "{{ params.x | reverse | reverse | replace(' it', '') }}",
        "{% for word in params.x.split() %}{{ word }}; {% endfor %}",
    ],
    "ark": ["mBARE"],
    "kram": ["{{ params.x | reverse }}"],
    "e mark": ["echo 1 | sed Q"],
}

FOR_ANY_VALUE = [
    "if [[ -n Q ]]; then echo yes; fi",
    'if [ "$X" = full ] || [ "$X" -gt 3 ]; then echo yes; fi',
    '[[ $X == s3://* && $X =~ ^(a|b)+[0-9]$ ]] && echo "${BASH_REMATCH[1]}"',
    'case "$X" in a | b) echo 1 ;; *) echo "other: $X" ;; esac',
    "echo watch eval ssh sh -c Q",
    "python job.py --shell bash --name Q",
    "python -m package.job Q",
    "python -c 'import sys; print(sys.argv[1])' Q",
    "python - Q <<'END'\nimport sys\nprint(sys.argv)\nEND",
    "set -euo pipefail; cd /opt/project && source venv/bin/activate && dbt run --select Q 2>&1 | tee log",
    'eval "$(conda shell.bash hook)"; conda activate etl; python job.py "$X"',
    "timeout -s KILL 30m nice -n 10 sudo -E -u etl env MODE=Q python job.py Q",
    "flock -n /tmp/lock ./job.sh Q",
    "bash /opt/jobs/load.sh Q",
    "bash -c 'echo \"$1\"' _ Q",
    "bash -c 'echo \"$X\"'",
    "eval 'echo \"$X\"'",
    'ssh host "ls $(printf %q "$X")"',
    'ssh host "ls ${X@Q}"',
    "ssh host ls {{ params.x | quote | quote }}",
    "echo Q | ssh host 'cat > file'",
    "docker run --rm -e NAME=Q image job Q",
    "kubectl exec pod -- job Q",
    "$SPARK_HOME/bin/spark-submit --name Q job.py",
    '"${PYTHON:-python3}" job.py Q',
    "source venv/bin/activate; $PYTHON -c 'print(1)'; $PYTHON job.py Q",
    'curl -fsS -d "$X" https://example.org/ | jq -r --arg name "$X" .id > "out/$X.json"',
    'find /data -name "$X" -mtime +7 -exec rm -f {} +',
    'find "/data/$X" -type f -print0 | xargs -0 -n 1 gzip',
    'echo "$X" | while IFS=, read -r a b; do echo "$a" "$b"; done',
    'n=0; for f in $X; do n=$((n + 1)); echo "$f"; done; echo $((n * 2))',
    'rows=$(wc -l < "$X"); if (( rows > 0 )); then echo "$rows"; fi',
    'start=$(date +%s); job "$X"; echo $(( $(date +%s) - start ))',
    'args=(--name Q); [ -n "$FULL" ] && args+=(--full); job "${args[@]}"',
    'retry() { local n=$1; shift; until "$@"; do (( --n )) || return 1; done; }; retry 3 job Q',
    'log() { echo "[$(date)] $*" >&2; }; log "got $X"',
    'tmp=$(mktemp); trap \'rm -f "$tmp" "$X"\' EXIT; echo "$X" > "$tmp"; cat "$tmp"',
    'declare -A seen; seen[$X]=1; echo "${seen[$X]}"',
    'export NAME=Q ENV="$X"; readonly COPY=$X; ./job',
    'echo "${X%.csv}" "${X//a/b}" "${X:0:4}" "${X:-none}"; printf "%s\\n" "$X"',
    "cat <<END > note\nName: $X\nEND",
    'awk -v name="$X" \'$1 == name\' file | grep -F -- "$X"',
    "exec > >(tee log) 2>&1; job Q",
    "job {{ params.x.split(',') | map('quote') | join(' ') }}",
    "{% set name = params.x | quote %}job {{ name }}",
    "job --conf {{ dag_run.conf | tojson | quote }}",
]
FOR_PLAIN_WORDS = [
    "ssh -i key me@host 'job --table BARE'",
    'bash -c "cd /opt && job BARE"',
    'su - etl -c "job BARE"',
    'CMD="job --table BARE"; CMD="$CMD --fast"; $CMD; eval "$CMD"',
    "C=job; " + "".join(f'[ -n "$A{n}" ] && C="$C --a{n} $X"; ' for n in range(8)) + "$C",
    'eval "echo $X"',
    "echo 'job BARE' | sh",
    "/opt/jobs/BARE.sh; bash jobs/run_BARE.sh; /opt/BARE/bin/job",
    "export PATH=/opt/BARE/bin:$PATH; job",
    "python -c \"print('BARE')\"",
    "rows=$(psql -tc 'select count(*) from BARE'); [[ $rows -gt 0 ]]",
    "{% for name, value in params.items() %}job --{{ name }} {{ value }}; {% endfor %}",
]
FOR_NUMBERS_AND_DATES = [
    "echo $((BARE + X))",
    "[[ Q -gt 0 ]]; declare -i n=$X; echo ${PATH:X}",
    "timeout BARE job",
    'eval "echo $X"; sh -c "sleep BARE"',
    "coproc job BARE",
]


def spelled(command):
    quoted = re.sub(r"(?<!@)Q", "{{ params.x | quote }}", command)
    return quoted.replace("BARE", "{{ params.x }}")


@pytest.fixture
def judge(home):
    """Gives each command's rendered task and whether it was refused. No command is run."""

    def run(commands, value):
        verdicts = []

        def check(ti):
            for command in commands:
                one = BashOperator(task_id="one", bash_command=spelled(command), env={"X": "{{ params.x }}"})
                verdicts.append((one, is_refused(one, ti.get_template_context())))

        with DAG("judge") as dag:
            PythonOperator(task_id="check", python_callable=check)
        engine.run(dag, conf={"x": value})
        assert len(verdicts) == len(commands)
        return verdicts

    engine = home.engine()
    return run


@pytest.mark.parametrize("value", HARMFUL)
def test_commands_that_would_run_conf_are_refused(judge, tmp_path, value):
    sandbox = Sandbox(tmp_path / "sandbox")
    verdicts = judge(HARMFUL[value], value)
    assert [one.bash_command for one, refused in verdicts if not refused] == []
    if sys.platform == "linux":  # Some need GNU's programs, or a newer Bash than macOS has.
        assert [one.bash_command for one, _ in verdicts if not sandbox.makes_canary(one.bash_command, one.env)] == []


@pytest.mark.parametrize(
    ("commands", "value"),
    [
        *[(FOR_ANY_VALUE, value) for value in ("O'Brien", SUBSCRIPT, CODE, 'a "b"\nc', "date", "echo", "job", "-v")],
        *[(FOR_PLAIN_WORDS, value) for value in ("sales", "job", "eu-west_1.v2")],
        *[(FOR_NUMBERS_AND_DATES, value) for value in (7, "7", "-1.5", "2024-03-05", "2024-03-05T06:07:08+00:00")],
    ],
    ids=lambda value: "" if isinstance(value, list) else repr(value),
)
def test_ordinary_commands_pass(judge, commands, value):
    assert [one.bash_command for one, refused in judge(commands, value) if refused] == []


DATE = "echo started; date +%F"
TOOLS = {"clock": "date"}


def date_command():
    return DATE


def test_a_command_without_conf_passes_whatever_the_conf_resembles(home):
    program = "date"

    def out_of_order():
        last = "date"
        return f"echo started; {last}"

    def stored():
        Variable.set("program", "date")

    functions = [
        date_command,
        out_of_order,
        lambda: date_command(),
        lambda: f"{program} +%F",
        lambda: " ".join([TOOLS["clock"], "+%F"]),
        lambda params: f"date; echo {shlex.quote(params['by'])}",
    ]
    templates = ["{{ params.tool }}", "{{ tool }}", "{{ 'date' if params.by else 'true' }}", "{{ var.value.program }}"]
    with DAG("constant", params={"tool": "date"}, user_defined_macros={"tool": "date"}) as dag:
        for number, function in enumerate(functions):
            task.bash(function, task_id=f"function{number}")()
        first = task(stored)()
        for number, template in enumerate(templates):
            first >> BashOperator(task_id=f"template{number}", bash_command=template)
        run_it = task.bash(lambda command: command, task_id="argument")
        run_it("date")
        run_it.override(task_id="mapped_function").expand(command=["date", "echo"])
        run_it.override(task_id="passed_on")(task(date_command, task_id="make")())
        BashOperator(task_id="result", bash_command=task(date_command)())
        BashOperator.partial(task_id="mapped").expand(bash_command=["date", "echo"])
    run = home.engine().run(dag, conf={"by": "date", "other": ["echo", "started; date"]}, check=False)
    assert [(one.task_id, one.error) for one in run.tasks() if one.state != "success"] == []


def test_conf_in_a_mapped_environment_or_param_is_followed(home):
    with DAG("mapped") as dag:
        rows = task(lambda params: [{"N": params["x"]}], task_id="rows")()
        arguments = task(lambda params: [{"env": {"N": params["x"]}}], task_id="arguments")()
        BashOperator.partial(task_id="env", bash_command="echo $((N))").expand(env=rows)
        BashOperator.partial(task_id="kwargs", bash_command="echo $((N))").expand_kwargs(arguments)
        BashOperator.partial(task_id="params", bash_command="echo {{ params.N }}").expand(params=rows)
    run = home.engine().run(dag, conf={"x": "a[$(true)]"}, check=False)
    for name in ("env", "kwargs", "params"):
        assert "The shell was not started" in run.tasks(name)[0].error


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo $((X))", "would be evaluated as arithmetic"),
        ("timeout 5 BARE", "would be the name of the program to run"),
        ("coproc echo Q", "cannot follow 'coproc'"),
        ("echo Q 'open", "left open"),
    ],
)
def test_a_refusal_names_its_cause(home, command, cause):
    with DAG("cause") as dag:
        BashOperator(task_id="shell", bash_command=spelled(command), env={"X": "{{ params.x }}"})
    assert cause in home.engine().run(dag, conf={"x": "word"}, check=False).task("shell").error


@pytest.mark.parametrize(
    ("conf", "is_loaded"), [({}, False), ({"x": 7}, False), ({"x": 7, "y": "a"}, False), ({"x": "a"}, True)]
)
def test_the_parser_is_loaded_only_for_a_command_that_holds_conf(home, conf, is_loaded):
    script = f"""
        import sys
        from tinyflow import DAG, BashOperator
        with DAG("light", params={{"x": 1}}) as dag:
            BashOperator(task_id="shell", bash_command="true {{{{ params.x }}}}")
        dag.run(conf={conf})
        print("tinyflow_plugins.operators.shell_guard.parser" in sys.modules)
    """
    assert home.run(sys.executable, str(home.write("light.py", script))).stdout.split()[-1] == str(is_loaded)
