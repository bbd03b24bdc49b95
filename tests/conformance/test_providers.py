"""Finding, installing and listing providers, with small ones that are built here. No package index is asked."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile

import pytest

import tinyflow
from tinyflow import AirflowTaskTimeout, TinyflowError
from tinyflow_plugins.providers import helpers, services
from tinyflow_plugins.providers.installer import UNDECLARED, requirement

pytestmark = pytest.mark.slow

INFO = """
def get():
    return {
        "connection-types": [{"connection-type": "asana", "hook-class-name": "airflow.providers.asana.hooks.Hook"}],
        "config": {"asana": {"options": {"pages": {"default": "7"}, "team": {"default": None}}}},
    }
"""
HOOK = """
from airflow.sdk import BaseHook
class Hook(BaseHook):
    conn_name_attr = "asana_conn_id"
    def __init__(self, asana_conn_id):
        self.host = self.get_connection(asana_conn_id).host
"""


def wheel(folder, name, version="1.0", requires=(), files=None, entry=None):
    stem = f"{name.replace('-', '_')}-{version}"
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {one}\n" for one in requires),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": f"[apache_airflow_provider]\nprovider_info = {entry}\n" if entry else "",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in {**(files or {}), **{f"{stem}.dist-info/{key}": about[key] for key in about}}.items():
            archive.writestr(file, text)
    return path


def provider(folder, name, info=INFO, files=(), **options):
    modules = {"__init__.py": "", "info.py": info, "hooks.py": HOOK, **dict(files)}
    modules = {f"airflow/providers/{name}/{file}": text for file, text in modules.items()}
    entry = f"airflow.providers.{name}.info:get"
    return wheel(folder, f"apache-airflow-providers-{name}", files=modules, entry=entry, **options)


@pytest.fixture
def add(home, tmp_path):
    """Puts a provider where the home's processes find it."""
    home.env["PYTHONPATH"] = str(tmp_path / "site")
    return lambda name, **options: shutil.unpack_archive(provider(tmp_path, name, **options), tmp_path / "site", "zip")


def python(home, text):
    script = home.write("script.py", "import tinyflow; tinyflow.install_airflow_names()\n")
    script.write_text(script.read_text() + home.write("body.txt", text).read_text())
    return home.run(sys.executable, script).stdout.strip()


MISSING = {
    "from airflow.providers.amazon.aws.hooks.s3 import S3Hook": "tinyflow providers install amazon",
    "import airflow.providers.apache.hive.operators.hive": "tinyflow providers install apache-hive",
    "from airflow.providers.common.sql.operators import sql": "tinyflow providers install common-sql",
    "from airflow.providers.postgres.operators.postgres import PostgresOperator": "tinyflow providers install postgres",
    "from airflow.operators.mysql_operator import MySqlOperator": "tinyflow providers install mysql",
    "from airflow.contrib.operators.bigquery_operator import *": "tinyflow providers install google",
    "from airflow.decorators import task; task.docker(image='x')": "tinyflow providers install docker",
    "import airflow.providers.amazn": "Did you mean 'amazon'?",
}


def test_a_dag_that_lacks_a_provider_is_told_how_to_get_it(home):
    files = {str(home.write(f"dags/dag_{n}.py", f"{line}  # DAG\n")): MISSING[line] for n, line in enumerate(MISSING)}
    home.cli("dags", "reserialize", status=None)
    errors = home.engine().import_errors()
    assert {file: errors[file].strip()[-len(advice) :] for file, advice in files.items()} == files


def test_asking_whether_a_provider_is_there_raises_nothing(home):
    script = """
        import importlib.util, airflow.providers
        from airflow.operators.sensors import *
        spec = importlib.util.find_spec("airflow.providers.http")
        print(spec, hasattr(airflow.providers, "http"), TimeSensor.__name__)
    """
    assert python(home, script) == "None False TimeSensor"


def test_what_an_uninstall_leaves_is_no_provider(home, add, tmp_path):
    (tmp_path / "site/airflow/providers/asana/__pycache__").mkdir(parents=True)
    home.write("dags/a.py", "from airflow.providers.asana.hooks import Hook  # DAG")
    home.cli("dags", "reserialize", status=None)
    assert "tinyflow providers install asana" in str(home.engine().import_errors())


def test_a_provider_gives_hooks_and_defaults_despite_a_broken_one(home, add):
    add("asana")
    add("redis", info="raise RuntimeError('broken')")
    home.env["AIRFLOW_CONN_TASKS"] = "asana://example.org"
    script = """
        from airflow.configuration import conf
        print(tinyflow.BaseHook.get_hook("tasks").host, conf.getint("asana", "pages") + 1, conf.get("asana", "team"))
    """
    assert python(home, script) == "example.org 8 None"
    assert [(row["name"], row["connection_types"], row["problem"]) for row in home.rows("providers", "list")] == [
        ("asana", ["asana"], ""),
        ("redis", [], "RuntimeError: broken"),
    ]


@pytest.mark.parametrize(("own", "expected"), [("", "new"), ("SimpleHttpOperator = 'own'", "own")])
def test_a_removed_name_is_put_back_unless_the_provider_has_it(home, add, own, expected):
    add("http", files={"operators/__init__.py": "", "operators/http.py": f"HttpOperator = 'new'\n{own}"})
    script = """
        from airflow.providers.http.operators.http import *
        from airflow.providers.http.operators.http import SimpleHttpOperator
        print(HttpOperator, SimpleHttpOperator)
    """
    assert python(home, script) == f"new {expected}"


def test_a_trigger_gets_an_enum_that_only_its_module_loads(home, add):
    trigger = """
import enum
from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent
Size = enum.IntEnum("Size", "SMALL LARGE")
class Trigger(BaseTrigger):
    def __init__(self, size):
        self.size = size
    def serialize(self):
        return f"{__name__}.Trigger", {"size": self.size}
    async def run(self):
        yield TriggerEvent(self.size.name)
class Waits(BaseOperator):
    def execute(self, context, event=None):
        return event or self.defer(trigger=Trigger(Size.LARGE), method_name="execute")
"""
    add("asana", files={"waiting.py": trigger})
    dag = """
        from airflow.providers.asana.waiting import Waits
        from tinyflow import DAG
        with DAG("waits", schedule="@once"):
            Waits(task_id="wait")
    """
    home.write("dags/waits.py", dag)
    home.cli("scheduler", "--until-idle")
    assert home.engine().runs("waits")[0].result("wait") == "LARGE"


def test_only_the_processes_that_use_a_provider_import_it(home, add, tmp_path):
    add("asana", files={"__init__.py": f"open({str(tmp_path / 'imported')!r}, 'w')"})
    dag = """
        from tinyflow import DAG, task
        with DAG("plain", schedule="@once"):
            task.bash(lambda: "true")()
    """
    home.write("dags/plain.py", dag)
    home.cli("scheduler", "--until-idle")
    assert [run.state for run in home.engine().runs("plain")] == ["success"]
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("postgres", "apache-airflow-providers-postgres"),
        (" Common.SQL ", "apache-airflow-providers-common-sql"),
        ("amazon[aiobotocore]>=9,<10", "apache-airflow-providers-amazon[aiobotocore]>=9,<10"),
        ("apache_airflow_providers_new==1.0", "apache-airflow-providers-new==1.0"),
    ],
)
def test_a_name_is_read_as_people_write_it(given, expected):
    assert requirement(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("postgress", "Did you mean 'postgres'"),
        ("requests", "There is no provider"),
        ("standard", "built in"),
        ("apache-airflow==3.4.1", "built in"),
        ("--index-url=airflow", "names no package"),
        ("airflow-x @ file:///x.whl", "names no package"),
        ("", "names no package"),
    ],
)
def test_what_is_no_provider_is_not_installed(given, message):
    with pytest.raises(TinyflowError, match=message):
        requirement(given)


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_install_leaves_airflow_out(home, tmp_path, tool):
    if tool == "uv" and not shutil.which("uv"):
        pytest.skip("needs uv")
    (wheels := tmp_path / "wheels").mkdir()
    for name in (*UNDECLARED, "client"):
        wheel(wheels, name)
    wheel(wheels, "apache-airflow", "3.4.1", requires=["apache-airflow-core"])
    for version in ("1.0", "2.0"):
        provider(wheels, "asana", version=version, requires=["apache-airflow>=2.11", "client", "compiled>=2"])

    # An environment that borrows tinyflow and its libraries, in a way that installers do not see.
    subprocess.run([sys.executable, "-m", "venv", *["--without-pip"] * (tool == "uv"), tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    start = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r}); import tinyflow; exit(tinyflow.main())"
    home.env = {name: value for name, value in home.env.items() if not name.startswith(("PIP_", "UV_"))}
    home.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    home.env["UV_CONFIG_FILE"] = str(
        home.write("uv.toml", f"no-index = true\nfind-links = [{json.dumps(str(wheels))}]")
    )
    home.env["UV_NO_CACHE"] = "1"

    def install(*arguments, **options):
        command = tmp_path / "env/bin/python", "-c", start, "providers", "install", "--installer", tool
        done = home.run(*command, *arguments, **options)
        assert done.stdout == ""
        return done.stderr, {path.stem for path in site.glob("*.dist-info") if path.match("[ac][plo]*")}

    said, installed = install("asana", status=1)
    assert f"Error: {tool} could not install asana" in said
    assert installed == set()
    assert install("asana==1.0", "--without", "compiled")[1] == {"apache_airflow_providers_asana-1.0", "client-1.0"}
    assert install("asana", "-U", "--without", "compiled")[1] == {"apache_airflow_providers_asana-2.0", "client-1.0"}


def test_with_no_provider_the_list_says_how_to_get_one(home):
    assert "tinyflow providers install" in home.cli("providers", "list").stderr


def test_helpers_give_what_airflow_3_gave():
    nested = {"a": None, "b": 0, "c": {"d": None}, "e": [None, 1, {"x": None}], "t": (None,)}
    assert helpers.prune_dict(nested) == {"b": 0, "c": {}, "e": [1, {}], "t": (None,)}
    assert helpers.prune_dict(nested, "truthy") == {"e": [1], "t": (None,)}
    assert helpers.convert_camel_to_snake("HTTPServerURLx2Y") == "h_ttpserver_urlx2_y"
    assert [helpers.qualname(one) for one in (dict, {})] == ["builtins.dict"] * 2
    assert not helpers.is_arg_set(tinyflow.NOTSET)


def test_pruning_keeps_exactly_the_values_that_are_not_none():
    draw = random.Random(5)

    def grow(depth):
        parts = [grow(depth - 1) for _ in range(draw.randrange(4) if depth else 0)]
        return draw.choice([parts, dict(enumerate(parts)), None, 0, "x"])

    def leaves(value):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves(part)] if isinstance(value, dict | list) else [value]

    for _ in range(200):
        tree = [grow(4)]
        assert leaves(helpers.prune_dict(tree)) == [leaf for leaf in leaves(tree) if leaf is not None]


def test_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    with pytest.raises(KeyError), helpers.patch_environ({"KEPT": None, "ADDED": "2"}):
        assert os.environ["ADDED"] == "2"
        os.environ["KEPT"]
    assert (os.environ["KEPT"], "ADDED" in os.environ) == ("1", False)


def test_a_timeout_leaves_the_timer_of_its_task_running():
    signal.setitimer(signal.ITIMER_REAL, 600)
    try:
        with pytest.raises(AirflowTaskTimeout, match="slow"), services.timeout(0.01, "slow"):
            time.sleep(60)
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    assert 500 < left < 600
