"""setdefault, update and delete on Variables; building, parsing and printing Connections."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task
from airflow.hooks.base import BaseHook
from airflow.models import Connection, Variable
from airflow.operators.empty import EmptyOperator

from case_support import observer, outcome

seen = observer(__file__)

CASE = {
    "env": {
        "AIRFLOW_VAR_DETAIL_EMPTY": "",
        "AIRFLOW_VAR_DETAIL_BROKEN": "{oops",
        "AIRFLOW_VAR_DETAIL_PARSE": "2",
        "AIRFLOW_CONN_DETAIL_DB": "postgresql://me:p%2Fw@db.invalid:5433/shop?sslmode=off&empty=",
        "AIRFLOW_CONN_DETAIL_NESTED": "my-type://host.invalid?__extra__=%7B%22a%22%3A%7B%22b%22%3A1%7D%7D",
    }
}


def fields(c):
    return [c.conn_type, c.host, c.port, c.login, c.password, c.schema, c.extra_dejson]


with DAG("variable_and_connection_details", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def variables():
        seen("empty", Variable.get("detail_empty", "default"))
        seen("broken", outcome(lambda: Variable.get("detail_broken", default_var={}, deserialize_json=True)))
        seen("default is not parsed", Variable.get("detail_absent", default_var="[1]", deserialize_json=True))
        seen("setdefault", [Variable.setdefault("detail_new", {"a": n}, deserialize_json=True) for n in (1, 2)])
        seen("stored text", Variable.get("detail_new"))
        Variable.update("detail_new", 5)
        seen("updated", Variable.get("detail_new"))
        seen("update absent", outcome(lambda: Variable.update("detail_absent", 1)))
        Variable.delete("detail_new")
        seen("deleted", outcome(lambda: Variable.get("detail_new")))

    @task
    def connections(rendered):
        seen("rendered", rendered)
        for name in ("detail_db", "detail_nested"):
            found = Connection.get_connection_from_secrets(name)
            seen(name, [fields(found), found.get_uri(), found.conn_id])
        built = Connection(
            conn_id="x",
            conn_type="http",
            host="https://api.invalid",
            login="a b",
            password="p@ss",
            port=8443,
            extra={"k": "v"},
        )
        seen("built", [built.get_uri(), built.extra, built.get_password(), fields(Connection(uri=built.get_uri()))])
        seen("absent", outcome(lambda: BaseHook.get_connection("detail_absent")))

    variables()
    connections(
        [
            "{{ conn.detail_db.port }}",
            "{{ conn.detail_nested.extra_dejson.a.b }}",
            "{{ conn.get('detail_absent', 'none') }}",
            "{{ var.json.get('detail_absent', {'a': 1}).a }}",
            "{{ var.value.get('detail_parse') | int + 1 }}",
        ]
    )
    for number in range(int(Variable.get("detail_parse"))):
        EmptyOperator(task_id=f"parsed_{number}")
