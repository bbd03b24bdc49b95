"""What a type checker makes of a user's DAG file."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tinyflow
from tinyflow import DAG, BaseOperator, TaskGroup, task
from tinyflow_hooks import options as hook_options
from tinyflow_plugins.operators import options
from tinyflow_plugins.sensors import options as sensor_options
from tinyflow_plugins.taskflow import signatures

ROOT = Path(__file__).parents[2]

# Exactly the lines marked "wrong" must be reported.
SAMPLE = """
from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Unpack, assert_type

from tinyflow import (
    DAG, BaseOperator, BashOperator, EmptyOperator, FileSensor, HttpSensor, PythonVirtualenvOperator,
    SQLExecuteQueryOperator, TaskInstance, asset, dag, setup, task, task_group, teardown,
)

if TYPE_CHECKING:
    from tinyflow import OperatorOptions, TaskOutput


class Greet(BaseOperator):
    def __init__(self, *, name: str, **kwargs: Unpack[OperatorOptions]) -> None:
        super().__init__(**kwargs)


@task
def load(count: int) -> list[int]:
    return list(range(count))


@task(retries=2, retry_delay=30)
def total(numbers: list[int], ti: TaskInstance | None = None, **context: Any) -> int:
    return sum(numbers)


@task.run_if(lambda context: True)
@task.bash(env={"A": "b"})
def shout(word: str, loud: bool = False) -> str:
    return f"echo {word}"


@task.sensor(poke_interval=5)
def ready() -> bool:
    return True


@task
def unannotated(numbers, params):
    return numbers[: params["top"]]


@setup
def start(size: int) -> str:
    return "cluster"


@teardown(on_failure_fail_dagrun=True)
def stop(cluster: str) -> None: ...


@task_group(tooltip="Both steps")
def both(count: int) -> None:
    total(load(count))


@dag(schedule="@daily", tags=["a"])
def pipeline(count: int = 3) -> None:
    both(count)


assert_type(pipeline(4), DAG)
assert_type(load.function(3), list[int])

with DAG("right", schedule=timedelta(hours=1), start_date=datetime(2024, 1, 1), dagrun_timeout=60) as right:
    numbers = load(3)
    assert_type(numbers, "TaskOutput[list[int]]")
    assert_type(total(numbers), "TaskOutput[int]")
    assert_type(load.expand(count=[1, 2]), "TaskOutput[Sequence[list[int]]]")
    bash = BashOperator(task_id="bash", bash_command="true", retries=3, cwd=start(1))
    total(numbers=numbers) >> bash >> [EmptyOperator(task_id="end"), stop(start(2))]
    shout(bash.output, loud=ready())
    shout(numbers["key"])
    load(right.param("count", 3))
    total(numbers.map(abs))
    shout.override(task_id="again", append_env=True)("hello")
    shout.partial(loud=True).expand(word=["a", "b"])
    unannotated(numbers)
    Greet(task_id="greet", name="you", pool="few")
    FileSensor(task_id="file", filepath="a", timeout=timedelta(hours=1), deferrable=True)
    HttpSensor(task_id="http", endpoint="/", poke_interval=1)
    SQLExecuteQueryOperator(task_id="sql", sql="SELECT 1")

load("three")  # wrong
load(1, 2)  # wrong
load(size=3)  # wrong
load()  # wrong
total(["a"])  # wrong
shout(3)  # wrong
start("big")  # wrong
stop(3)  # wrong
both("three")  # wrong
pipeline("three")  # wrong
load.override(retrys=2)  # wrong
load.override(retries=2)("three")  # wrong
task(retrys=2)  # wrong
task(retries="three")  # wrong
task.bash(poke_interval=5)  # wrong
task_group(tooltp="")  # wrong
dag(shedule="@daily")  # wrong
asset(shedule="@daily")  # wrong
DAG("a", shedule="@daily")  # wrong
DAG("a", max_active_runs="one")  # wrong
BashOperator(task_id="a")  # wrong
BashOperator(task_id="a", bash_command="true", retrys=3)  # wrong
BashOperator(task_id="a", bash_command="true", retries="three")  # wrong
EmptyOperator(task_id="a", retrys=3)  # wrong
Greet(task_id="a", name="you", retrys=3)  # wrong
FileSensor(task_id="a", filepath="a", poke_intervall=1)  # wrong
PythonVirtualenvOperator(task_id="a")  # wrong
"""


def test_mypy_reports_the_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    example = ROOT / "dags/word_count.py"
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "sample.py", str(example)]
    environment = os.environ | {"MYPYPATH": f"{ROOT}:{ROOT}/typings"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    reported = set(re.findall(r"^(.+?):(\d+): error", done.stdout, re.MULTILINE))
    lines = enumerate(SAMPLE.splitlines(), start=1)
    wrong = {("sample.py", str(number)) for number, line in lines if line.endswith("# wrong")}
    assert reported == wrong, done.stdout + done.stderr


def keys(typed_dict):
    return typed_dict.__required_keys__ | typed_dict.__optional_keys__


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)} - {"self"}


def test_the_options_of_dags_groups_and_the_base_operator_are_their_arguments():
    assert keys(options.DagAttributes) == DAG.ARGUMENTS
    assert keys(options.DagOptions) | {"dag_id"} == DAG.ARGUMENTS | named_parameters(DAG)
    assert keys(options.OperatorAttributes) == BaseOperator.ARGUMENTS
    assert keys(options.OperatorOptions) == BaseOperator.argument_names()
    assert keys(signatures.GroupOptions) | {"group_id", "expansion"} == named_parameters(TaskGroup)


def bundled_operators():
    for package in tinyflow.bundled_modules():
        if package.__name__.endswith((".operators", ".sensors", "_hooks")):
            for name in " ".join(package.NAMES.values()).split():
                found = getattr(tinyflow, name)
                if isinstance(found, type) and issubclass(found, BaseOperator):
                    yield name


@pytest.mark.parametrize("name", list(bundled_operators()))
def test_an_operators_signature_lists_its_arguments(name):
    operator = getattr(tinyflow, name)
    *_, rest = inspect.signature(operator.__init__).parameters.values()
    typed_dicts = vars(options) | vars(sensor_options) | vars(hook_options)
    unpacked = typed_dicts[re.fullmatch(r"Unpack\[(\w+)\]", rest.annotation)[1]]
    assert named_parameters(operator.__init__) | keys(unpacked) == operator.argument_names()


@pytest.mark.parametrize("kind", list(type(task).__annotations__))
def test_a_decorators_options_are_its_operators_arguments(kind):
    protocol = type(task).__annotations__[kind]
    typed_dict = getattr(signatures, protocol.replace("Kind", "TaskOptions"))
    operator = getattr(task, kind)(print).operator_class
    set_by_the_decorator = {"python_callable", "op_args", "op_kwargs", "bash_command"}
    assert keys(typed_dict) == operator.argument_names() - set_by_the_decorator
    assert keys(typed_dict) <= keys(signatures.AnyTaskOptions)


def test_dir_lists_the_operators_before_they_are_loaded():
    listed = subprocess.check_output([sys.executable, "-c", "import tinyflow; print(*dir(tinyflow))"], text=True)
    assert {"DAG", "BashOperator", "HttpSensor", "task"} <= set(listed.split())


def test_the_types_are_not_imported_at_run_time():
    program = "import sys; from tinyflow import FileSensor, HttpSensor, SqlSensor, asset, dag; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {module.__name__ for module in (options, sensor_options, hook_options, signatures)}.isdisjoint(loaded)
