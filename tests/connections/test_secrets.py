"""A secret goes out by every way that a task has, and must be found nowhere."""

import pytest
from conftest import TINYFLOW

LEAKY = """
    import json, logging, os, subprocess, sys, time
    from datetime import datetime
    from tinyflow import DAG, BashOperator, Connection, Variable, task

    def secrets():
        shop = Connection.get("shop")
        settings = Variable.get("settings", deserialize_json=True)
        return [shop.password, shop.extra_dejson["X-Api-Key"], Variable.get("api_token"), settings["db"]["password"]]

    with DAG("leaky", schedule="@once", start_date=datetime(2024, 1, 1)):
        @task
        def printed():
            print(*secrets(), secrets(), json.dumps(secrets()), Connection.get("shop").get_uri())
            logging.getLogger("mine").warning("%s", secrets())

        @task
        def child():
            subprocess.run(["echo", *secrets()])

        @task
        def raised():
            raise ValueError(secrets())

        @task
        def split():
            for secret in secrets():
                os.write(1, secret[:4].encode())
                time.sleep(0.3 * (secret == secrets()[0]))
                os.write(1, secret[4:].encode() + b"\\n")

        @task
        def downstream(given):
            print(given)

        printed(), child(), raised(), split(), downstream(task(secrets)())
        BashOperator(task_id="template", bash_command="echo {{ conn.shop.password | quote }} {{ var.value.api_token }}")
        BashOperator(task_id="environment", bash_command="env | grep -e _CONN_ -e _VAR_ -e _TOKEN -e SMTP")
        BashOperator(task_id="command", bash_command="$CLI variables get api_token; echo")
"""


@pytest.mark.parametrize("command", [("scheduler", "--until-idle"), ("dags", "test", "leaky")], ids=["local", "caller"])
def test_a_secret_appears_nowhere(home, command):
    home.write("dags/leaky.py", LEAKY)
    home.cli("connections", "add", "shop", "--conn-uri", "http://me:canary%22%27%40%C3%A9@h?X-Api-Key=canary-key")
    variables = '{"api_token": "canary-token", "settings": {"db": {"password": "canary-nested"}}}'
    home.cli("variables", "import", "-", stdin=variables)
    home.env |= {
        "CLI": TINYFLOW,
        "AIRFLOW_CONN_UNUSED": "http://me:canary%2funused@h?token=canary%2fquery",
        "AIRFLOW_CONN_AS_JSON": '{"conn_type": "http", "password": "canary\\u002djson"}',
        "AIRFLOW_CONN_BROKEN": "http://me:canary/broken@h",
        "TINYFLOW_VAR_MY_SECRET": "canary-variable",
        "AIRFLOW__SMTP__SMTP_PASSWORD": "canary-mail",
        "GITHUB_TOKEN": "canary-ambient",
    }
    done = home.cli(*command, status=None)
    (run,) = (engine := home.engine()).runs("leaky")
    assert [task.task_id for task in run.tasks() if task.state != "success"] == ["raised"]
    logs = {task.task_id: run.log(task.task_id) for task in run.tasks()}
    assert [name for name, text in logs.items() if "***" not in text] == ["secrets"]
    assert run.result("secrets")[2] == "canary-token"
    shown = "\n".join([done.stdout, done.stderr, *logs.values()])
    assert [line for line in shown.splitlines() if "cana" in line] == []
    engine.close()
    assert [path for path in home.path.rglob("*") if path.is_file() and b"canary" in path.read_bytes()] == []


HANDED_ON = """
    from tinyflow import Asset, Label, ObjectStoragePath, Param, TaskGroup, TriggerDagRunOperator, trigger_dag
    TOKEN = Variable.get("api_token")

    with DAG("child"):
        @task
        def use(dag_run=None):
            print(dag_run.conf)
            note(*dag_run.conf.values())
            return dag_run.conf
        use() >> BashOperator(task_id="echo", bash_command="echo {{ dag_run.conf | tojson | quote }}")

    shown = {"description": TOKEN, "doc_md": TOKEN, "dag_display_name": TOKEN, "tags": [TOKEN]}
    with DAG("job", params={"key": Param(TOKEN, description=TOKEN)}, **shown):
        with TaskGroup("group", tooltip=TOKEN, group_display_name=TOKEN):
            trigger = TriggerDagRunOperator(
                task_id="trigger",
                trigger_dag_id="child",
                conf={"dsn": "password={{ conn.shop.password }}"},
                wait_for_completion=True,
                executor_config={"env": {"TOKEN": TOKEN}, "object": ValueError(TOKEN)},
                doc_md=TOKEN,
                owner=TOKEN,
                task_display_name=TOKEN,
            )

        @task(outlets=[Asset(f"postgres://me:{TOKEN}@host/orders"), Asset(f"https://host/?key={TOKEN}")])
        def by_hand():
            trigger_dag("child", conf={"key": TOKEN})
            return ObjectStoragePath("memory://bucket/file", secret="CANARY" + "-option")

        @task
        def look_back():
            from tinyflow import DagRun
            print([run.conf for run in DagRun.find("child")])

        trigger >> Label(TOKEN) >> by_hand() >> look_back()
"""


def test_a_secret_that_is_handed_on_is_nowhere_in_the_file_or_on_show(home):
    home.cli("connections", "add", "shop", "--conn-uri", "postgres://me:CANARY-connection@host/db")
    home.cli("variables", "set", "api_token", "CANARY-variable")
    home.write_dag(HANDED_ON)
    home.cli("dags", "trigger", "job")
    shown = home.cli("dags", "trigger", "child", "--conf", '{"password": "CANARY-typed"}', "-o", "json").stdout
    shown += home.cli("scheduler", "--until-idle").stderr
    engine = home.engine()
    assert {run.state for run in engine.runs()} == {"success"}
    assert sorted(home.notes()) == ["CANARY-typed", "CANARY-variable", "password=CANARY-connection"]
    assert {"password": "CANARY-typed"} in [run.conf for run in engine.runs("child")]
    for run in engine.runs():
        shown += home.cli("dags", "details", run.dag_id).stdout
        shown += home.cli("dags", "list-runs", run.dag_id, "-o", "json").stdout
        for one in run.tasks():
            shown += run.log(one.task_id) + str(run.xcoms(one.task_id))
            shown += home.cli("tasks", "render", run.dag_id, one.task_id, run.run_id).stdout
    assert "***" in shown and "CANARY-" not in shown
    for file in home.path.rglob("*"):
        assert not file.is_file() or b"CANARY-" not in file.read_bytes(), file


def test_a_name_that_holds_a_secret_is_refused(home):
    home.cli("variables", "set", "api_token", "CANARY-variable")
    home.write_dag("""
        from tinyflow import trigger_dag
        with DAG("job"):
            task(lambda ti=None: ti.xcom_push(Variable.get("api_token"), 1), task_id="key")()
            task(lambda: trigger_dag("job", run_id=Variable.get("api_token")), task_id="run_id")()
    """)
    home.cli("dags", "run", "job", status=1)
    assert all("must not hold a secret" in task.error for task in home.engine().get_run("job").tasks())


def test_a_typed_conf_is_checked_against_the_stored_secrets_and_a_bad_one_is_not_quoted(home):
    home.cli("connections", "add", "shop", "--conn-uri", "postgres://me:CANARY-connection@host/db")
    home.write_dag("from tinyflow import Param\ndag = DAG('job', params={'password': Param('', maxLength=4)})")
    conf = '{"dsn": "CANARY-connection", "tokenizer": "plain-words-1", "max_tokens": 4096}'
    home.cli("dags", "trigger", "job", "--conf", conf)
    assert home.engine().get_run("job").record.conf == {"dsn": "***", "tokenizer": "plain-words-1", "max_tokens": 4096}
    refusal = home.cli("dags", "trigger", "job", "--conf", '{"password": "CANARY-long"}', status=1).stderr
    assert "too long" in refusal and "CANARY" not in refusal
