"""Dagster. In process it keeps everything in memory, which is its default there and its quickest way."""

import os

import dagster
import job


@dagster.op
def first():
    return job.add()


@dagster.op
def follow(value):
    return job.add(value)


@dagster.op
def join(values):
    return job.add(*values)


def call(index, above):
    if len(above) > 1:
        return join.alias(f"t{index}")(above)
    return (follow if above else first).alias(f"t{index}")(*above)


def build(name, graph):
    @dagster.job(name=name)
    def whole():
        job.evaluate(graph, call)

    return whole


def outcome(result, graph):
    return result.output_for_node(f"t{len(graph) - 1}"), lambda: len(result.get_step_success_events())


def run(name, graph, mode):
    if mode != "process":
        return outcome(build(name, graph).execute_in_process(), graph)
    recipe = dagster.build_reconstructable_job(
        "on_dagster", "build", (name, graph), reconstructor_working_directory=os.path.dirname(__file__)
    )
    with dagster.execute_job(recipe, dagster.DagsterInstance.get()) as result:
        return outcome(result, graph)


if __name__ == "__main__":
    os.environ["DAGSTER_HOME"] = os.getcwd()
    with open("dagster.yaml", "w") as settings:
        settings.write("telemetry:\n  enabled: false\n")
    job.main(run)
