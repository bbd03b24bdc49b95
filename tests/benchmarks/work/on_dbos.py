"""DBOS on its default SQLite file. The tasks are steps of one workflow, which is quicker than a queue."""

import job
from dbos import DBOS, SetWorkflowID

DBOS(config={"name": "benchmark"})
add = DBOS.step()(job.add)


@DBOS.workflow()
def flow(graph):
    return job.evaluate(graph, lambda _, values: add(*values))


def run(name, graph, mode):
    with SetWorkflowID(name):
        return flow(graph), lambda: sum(not step["error"] for step in DBOS.list_workflow_steps(name))


if __name__ == "__main__":
    DBOS.launch()
    job.main(run)
    DBOS.destroy()
