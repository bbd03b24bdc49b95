"""A string from a run's conf never becomes shell syntax, and ordinary values are not refused."""

import random
import shlex

import pytest

from tinyflow import DAG, BashOperator, BashSensor, Param, PythonOperator, task

X = "{{ dag_run.conf.x }}"


def template(command, **options):
    return lambda: BashOperator(task_id="shell", bash_command=command, **options)


def through_xcom(change, command="echo {{ ti.xcom_pull('read') }}"):
    def build():
        read = PythonOperator(task_id="read", python_callable=lambda dag_run: change(dag_run.conf["x"]))
        read >> BashOperator(task_id="shell", bash_command=command)

    return build


def as_whole_command(make):
    return lambda: BashOperator(task_id="shell", bash_command=task(lambda params: make(params["x"]), task_id="read")())


def mapped(make):
    def build():
        commands = task(lambda params: [make(part) for part in params["x"].split(",")], task_id="read")()
        BashOperator.partial(task_id="shell").expand(bash_command=commands)

    return build


def decorated(function):
    return lambda: task.bash(function, task_id="shell")(X)


def by_hand():
    def call(params, **context):
        return BashOperator(task_id="inner", bash_command=f"echo {params['x']}").execute(context)

    PythonOperator(task_id="shell", python_callable=call)


def sensor():
    BashSensor(task_id="shell", bash_command=f"echo {X}", timeout=0)


@pytest.fixture
def attempt(home):
    engine = home.engine()

    def run(build, value, **options):
        with DAG("guarded", **options) as dag:
            build()
        return engine.run(dag, conf={"x": value}, check=False)

    return run


def refused(run):
    return any("The shell was not started" in (one.error or "") for one in run.tasks("shell"))


@pytest.fixture
def marker(home, monkeypatch):
    """A file that appears if the command `mark` runs."""
    home.write("bin/mark", f"#!/bin/sh\n: > {home.path}/marked\n").chmod(0o700)
    monkeypatch.setenv("PATH", str(home.path / "bin"), prepend=":")
    return home.path / "marked"


ESCAPES = {
    "semicolon": (template(f"echo {X}"), "a; mark"),
    "newline": (template(f"echo {X}"), "a\nmark"),
    "substitution": (template(f'echo "{X}"'), "$(mark)"),
    "backticks": (template(f'echo "{X}"'), "`mark`"),
    "out of double quotes": (template(f'echo "{X}"'), '"; mark; "'),
    "out of single quotes": (template(f"echo '{X}'"), "'; mark; '"),
    "params": (template("echo {{ params.x }}"), "a && mark"),
    "nested": (template("echo {{ params.x.y[0] }}"), {"y": ["a | mark"]}),
    "key": (template("echo {% for key in params.x %}{{ key }}{% endfor %}"), {"a; mark": 1}),
    "lower": (template("echo {{ params.x | lower }}"), "A; MARK"),
    "replace": (template("echo {{ params.x | replace(' ', '_') }}"), "a b;mark"),
    "split": (template("echo {{ params.x.split(',')[1] }}"), "a,b;mark,c"),
    "join": (template("echo {{ params.x | join(' ') }}"), ["a", ";", "mark"]),
    "tojson": (template("echo {{ params.x | tojson }}"), "$(mark)"),
    "only on one branch": (template("echo {% if ';' in params.x %}{{ params.x | lower }}{% endif %}"), "A;MARK"),
    "set block": (template("{% set y %}{{ params.x }}{% endset %}echo {{ y }}"), "a; mark"),
    "quote inside quotes": (template('echo "{{ params.x | quote }}"'), "$(mark)"),
    "quote inside single quotes": (template("echo '{{ params.x | quote }}'"), "a; mark ;"),
    "quote in a document": (template("cat <<END\n{{ params.x | quote }}\nEND"), "$(mark)"),
    "quote in a comment": (template("true # {{ params.x | quote }}"), "a\nmark\n#"),
    "quote in backticks": (template("echo `echo {{ params.x | quote }}`"), "'`;mark;`'"),
    "quote after a backslash": (template("echo \\{{ params.x | quote }}"), "a;mark;#"),
    "quote in arithmetic": (template("echo $(( {{ params.x | quote }} ))"), "$(mark)"),
    "quote in a comparison": (template("[[ {{ params.x | quote }} -eq 1 ]]"), "a[$(mark)]"),
    "quote for eval": (template("eval echo {{ params.x | quote }}"), "a; mark"),
    "quote for a shell": (template("sh -c {{ params.x | quote }}"), "true; mark"),
    "quote for a shell's input": (template("sh <<< {{ params.x | quote }}"), "true; mark"),
    "inner shell": (template(f"sh -c 'echo {X}'"), "a; mark"),
    "as the command": (template(X), "mark"),
    "as the next command": (template(f"true && {X}"), "mark"),
    "after then": (template(f"if true; then {X}; fi"), "mark"),
    "in a substitution": (template(f'echo "$({X})"'), "mark"),
    "after an assignment": (template(f"NAME={X} true"), "1 mark"),
    "after a lone assignment": (template(f"name={X}; true"), "1 mark"),
    "an inner shell's command": (template(f'sh -c "{X}"'), "mark"),
    "a shell's document": (template(f"sh <<END\n{X}\nEND"), "mark"),
    "ending a document": (template("cat <<END\n{{ params.x[0] }}\n{{ params.x[1] }}\nEND\n:"), ["END", "mark"]),
    "part as the command": (template("{{ params.x.split(',')[1] }}"), "a,mark"),
    "variable that Bash runs": (template("true", env={"BASH_ENV": X}, append_env=True), "$(mark)"),
    "xcom": (through_xcom(str), "a; mark"),
    "xcom in lower case": (through_xcom(str.lower), "A; MARK"),
    "xcom cut up": (through_xcom(lambda x: f"file{x.split(',')[1]} z"), "1,a;mark,2"),
    "whole command": (as_whole_command(lambda x: f"echo {x}"), "a; mark"),
    "mapped": (mapped(lambda part: f"echo {part}"), "a,b;mark"),
    "decorated": (decorated(lambda x: f"echo {x}"), "a; mark"),
    "decorated with quotes": (decorated(lambda x: f"echo '{x}'"), "'; mark; '"),
    "decorated like its own text": (decorated(lambda x: f'echo "a;b" {x} mark'), ";"),
    "decorated template": (decorated(lambda x: "echo {{ params.x }}"), "a; mark"),
    "template in conf": (decorated(lambda x: f"echo {shlex.quote(x)}"), '{{ "\\x27\\x3bmark \\x27" }}'),
    "decorated, through a variable": (decorated(lambda x: f"n={shlex.quote(x)}; echo $((n))"), "a[$(mark)]"),
    "decorated wrapper": (decorated(lambda x: f"timeout 5 {x.split(',')[1]}"), "a,mark"),
    "xcom in arithmetic": (through_xcom(str.lower, "let {{ ti.xcom_pull('read') | quote }}"), "A[$(MARK)]"),
    "key as the command": (template("{% for key in params.x %}{{ key }}{% endfor %}"), {"mark": 1}),
    "hidden from its content": (template("echo {{ params.x | replace('_', '') }}"), "a;m_a_r_k"),
    "by hand": (by_hand, "a; mark"),
    "sensor": (sensor, "a; mark"),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_conf_that_would_run_a_command_is_refused(attempt, marker, name):
    assert refused(attempt(*ESCAPES[name]))
    assert not marker.exists()
    attempt(*ESCAPES[name], allow_shell_in_conf=True)
    assert marker.exists()


ORDINARY = [
    "hello world",
    "Hello, world!",
    "2024-03-05T06:07:08+00:00",
    "s3://a/b-c_d.csv",
    "a@b.c",
    "Zoë 東京",
    "echo",
]
AWKWARD = ["it's", 'say "hi"', "a; mark", "$(mark)", "`mark`", "a\nb", "https://x/?a=1&b=2", "*", "'", ";", "a\\", "#"]
FOR_ANY_VALUE = {
    "quote": template("printf %s {{ params.x | quote }} | od -c"),
    "quote in an option": template("true --name={{ params.x | quote }}; echo 'a;b' \"$(true)\""),
    "quote in a substitution": template('echo "$(echo {{ params.x | quote }})"'),
    "quote after a document": template("cat <<END\nit's\nEND\n# don't\necho {{ params.x | quote }}"),
    "quote as a shell's argument": template("sh -c 'echo \"$1\"' sh {{ params.x | quote }}"),
    "quote in an assignment": template("NAME={{ params.x | quote }} true"),
    "env": template('echo "$X"', env={"X": X}),
    "unused": template("echo 'a; b' \"{{ ds }}\" | cat; true # *"),
    "only tested": template("echo {% if params.x %}'yes'; true{% endif %}"),
    "cleaned": template("echo {{ params.x | length }} x{{ params.x | urlencode }}"),
    "xcom": through_xcom(str, "echo {{ ti.xcom_pull('read') | quote }}"),
    "decorated": decorated(lambda x: f"echo {shlex.quote(x)} | cat; echo 'done'"),
    "decorated, in a longer text": decorated(lambda x: "echo " + shlex.quote(f"Hello {x} again")),
    "decorated, with a template": decorated(lambda x: f"echo {{{{ ds }}}} {shlex.quote(x)}"),
    "decorated, as a list": decorated(lambda x: shlex.join(["echo", "a b", x])),
    "whole command": as_whole_command(lambda x: f"cd / && echo {shlex.quote(x)}"),
}
FOR_ORDINARY_VALUES = {
    "bare": template(f"echo {X}"),
    "in a sentence": template(f"echo \"Got ({X}); fine|{X}\" 'and {X}'"),
    "continued line": template(f"echo \\\n  {X}"),
    "document": template(f"cat <<END\n{X}\nEND"),
    "array": template(f"words=({X}); for word in {X}; do true; done"),
    "json": template("echo '{{ dag_run.conf | tojson }}' \"{{ params }}\""),
    "xcom": through_xcom(str.upper),
    "decorated": decorated(lambda x: f"cd / && echo {x}"),
    "sensor": sensor,
}


@pytest.mark.parametrize("name", FOR_ANY_VALUE)
def test_any_value_can_be_passed_as_data(attempt, marker, name):
    assert [value for value in [*AWKWARD, "echo"] if attempt(FOR_ANY_VALUE[name], value).state != "success"] == []
    assert not marker.exists()


@pytest.mark.parametrize("name", FOR_ORDINARY_VALUES)
def test_ordinary_values_pass(attempt, name):
    values = [*ORDINARY, 7, ""] if name != "xcom" else ORDINARY
    assert [value for value in values if attempt(FOR_ORDINARY_VALUES[name], value).state != "success"] == []


@pytest.mark.parametrize("command", [f'echo "{X}"', f"echo '{X}'"])
def test_a_value_that_fills_its_quotes_and_stays_inside_passes(attempt, command):
    assert attempt(template(command), "https://x/?a=1&b=(2);").result("shell") == "https://x/?a=1&b=(2);"


def test_commands_that_tasks_build_pass_if_they_quote(attempt):
    run = attempt(mapped(lambda part: f"cd / && echo {shlex.quote(part)}"), "it's,a; b,plain")
    assert run.result("shell") == ["it's", "a; b", "plain"]


def test_a_default_or_a_choice_of_a_param_is_the_authors_text(attempt):
    params = {"x": Param("echo a; echo b", enum=["echo a; echo b", "echo c | cat"])}
    assert attempt(template("{{ params.x }}"), "echo a; echo b", params=params).result("shell") == "b"
    assert attempt(template("{{ params.x }}"), "echo c | cat", params=params).result("shell") == "c"


def test_the_authors_values_are_not_taken_for_conf_that_resembles_them(attempt):
    build = template("{{ params.tool }} {{ params.x | quote }} && {{ params.then }}")
    run = attempt(build, "echoes; it's", params={"tool": "echo", "then": "true; echo 'done'"})
    assert run.result("shell") == "done"


def test_a_conf_near_its_size_limit_is_checked(attempt):
    values = [f"file {number}; x" for number in range(40_000)]
    assert attempt(template("echo {{ params.x[7] | quote }}"), values).result("shell") == "file 7; x"
    assert refused(attempt(template("echo {{ params.x[7] }}"), values))


def test_template_files_and_native_rendering_are_guarded(attempt, home):
    home.write("scripts/say.sh", "echo {{ params.x }}; true\n")
    options = {"template_searchpath": str(home.path / "scripts"), "render_template_as_native_obj": True}
    assert attempt(template("say.sh"), "true", **options).result("shell") == "true"
    assert refused(attempt(template("say.sh"), "a; true", **options))


def test_the_refusal_is_not_retried_and_shows_the_ways_out(attempt):
    failed = attempt(template(f"echo {X}", retries=3, retry_delay=0), "a; b").task("shell")
    assert (failed.state, failed.try_number) == ("failed", 1)
    assert all(way in failed.error for way in ("env=", "| quote", "allow_shell_in_conf=True"))


def test_random_values_never_run_a_command(attempt, marker):
    rng, pieces = random.Random(8), ["mark", "mark", " ", ";", "'", '"', "$(", ")", "`", "\n", "\\", "#", "&", "a", ","]
    builds = [build for build, value in ESCAPES.values() if isinstance(value, str)] + list(FOR_ANY_VALUE.values())
    for _ in range(100):
        number, value = rng.randrange(len(builds)), "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        attempt(builds[number], value)
        assert not marker.exists(), (number, value)
