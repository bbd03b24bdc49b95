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
