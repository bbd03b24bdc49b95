"""What runs below a branch or short circuit that has several indexes."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.utils.task_group import TaskGroup

CASE = {"needs_scheduler": True}

with DAG("mapped_branch_children", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def numbers(count):
        return list(range(count))

    @task.short_circuit
    def gate(n, closed):
        return n not in closed

    @task.branch
    def choose(n, closed, children):
        return None if n in closed else children

    @task
    def work(n=None):
        return n

    def plain(task_id, **options):
        return work.override(task_id=task_id, **options)()

    def mapped(task_id, values, **options):
        return work.override(task_id=task_id, **options).expand(n=values)

    @task_group
    def group(n):
        work.override(task_id="first")(n) >> plain("second", trigger_rule="all_done")

    one = numbers.override(task_id="one")(1)
    two = numbers.override(task_id="two")(2)
    three = numbers.override(task_id="three")(3)

    def other_widths():
        return [
            mapped("same_xcom", two),
            mapped("wider_literal", [0, 1, 2]),
            mapped("wider_xcom", three),
            mapped("narrower_literal", [0]),
            mapped("narrower_xcom", one),
        ]

    def two_generations():
        same = mapped("same_literal", [0, 1])
        single = plain("plain")
        same >> mapped("mapped_below_mapped", [0, 1])
        same >> mapped("mapped_below_mapped_all_done", [0, 1], trigger_rule="all_done")
        same >> plain("plain_below_mapped_all_done", trigger_rule="all_done")
        single >> mapped("mapped_below_plain", [0, 1])
        return [same, single]

    def ids(prefix, names):
        return [f"{prefix}.{name}" for name in names.split()]

    with TaskGroup("gate_some"):
        gates = gate.partial(closed=[1]).expand(n=two)
        gates >> [*two_generations(), *other_widths()]
        gates >> group.expand(n=two)

    with TaskGroup("gate_some_direct"):
        gate.override(ignore_downstream_trigger_rules=False).partial(closed=[0]).expand(n=[0, 1]) >> two_generations()

    with TaskGroup("gate_all"):
        gates = gate.partial(closed=[0, 1]).expand(n=[0, 1])
        gates >> [*two_generations(), mapped("same_xcom", two), mapped("wider_xcom", three)]

    with TaskGroup("branch_some"):
        children = ids("branch_some", "same_literal plain same_xcom wider_literal wider_xcom")
        children += ids("branch_some", "narrower_literal narrower_xcom group.first")
        choices = choose.partial(closed=[1], children=children).expand(n=two)
        choices >> [*two_generations(), *other_widths()]
        choices >> group.expand(n=two)

    with TaskGroup("branch_all"):
        choices = choose.partial(closed=[0, 1], children=[]).expand(n=[0, 1])
        choices >> [plain("plain"), mapped("same_xcom", two), mapped("wider_literal", [0, 1, 2])]

    def below_a_mapped_group(decide):
        """The task that decides is in a mapped group, and its children are outside."""

        @task_group
        def each(n):
            return decide(n)

        each.expand(n=[0, 1]) >> [plain("plain"), mapped("same_xcom", two), mapped("wider_literal", [0, 1, 2])]

    with TaskGroup("grouped_branch_some"):
        children = ids("grouped_branch_some", "plain same_xcom wider_literal")
        below_a_mapped_group(lambda n: choose(n, [0], children))

    with TaskGroup("grouped_branch_all"):
        below_a_mapped_group(lambda n: choose(n, [0, 1], []))

    with TaskGroup("grouped_gate_some"):
        below_a_mapped_group(lambda n: gate(n, [0]))
