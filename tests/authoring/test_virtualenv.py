"""Functions that run in a virtual environment of their own. Their packages come from a local wheel."""

import importlib.util
import shutil
import zipfile

import pytest

from tinyflow import DAG, task

needs_installer = pytest.mark.skipif(
    not (shutil.which("uv") or importlib.util.find_spec("ensurepip")), reason="needs uv, or a Python with ensurepip"
)


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "greeting-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("greeting.py", "WORD = 'hello'")
        archive.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr(
            "greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("greeting-1.0.dist-info/RECORD", "")
    return str(path)


@needs_installer
def test_requirements_are_installed_once_under_a_cache_path(home, wheel, tmp_path):
    with DAG("isolated") as dag:

        @task.virtualenv(requirements=[wheel], index_urls=[], system_site_packages=False, venv_cache_path=tmp_path)
        def greet(name, ds):
            import importlib.util

            import greeting

            return f"{greeting.WORD} {name} {ds}", importlib.util.find_spec("tinyflow")

        greet("you") >> greet("again")
    run = home.engine().run(dag, logical_date="2024-03-05")
    assert run.result("greet") == ("hello you 2024-03-05", None)
    assert "greeting" in run.log("greet") and "greeting" not in run.log("greet__1")


@needs_installer
def test_a_requirement_that_cannot_be_met_fails_the_task(home):
    with DAG("isolated") as dag:

        @task.virtualenv(requirements=["absent"], index_urls=[])
        def work():
            pass

        work()
    assert "Installing the requirements" in home.engine().run(dag, check=False).task("work").error


def test_an_error_in_the_function_is_in_the_log(home):
    with DAG("isolated") as dag:

        @task.virtualenv(system_site_packages=False)
        def work():
            raise ValueError("from inside")

        work()
    run = home.engine().run(dag, check=False)
    assert run.state == "failed"
    assert "ValueError: from inside" in run.log("work")
