"""Prefect with the temporary server that it starts. Tasks are called, which is quicker than submitting them."""

import job
from prefect import flow, task

add = task(job.add)


def run(name, graph, mode):
    states = []

    def call(_, values):
        states.append(add(*values, return_state=True))
        return states[-1].result()

    # Its server records tasks some time later, so the states that the calls return are counted.
    return flow(lambda: job.evaluate(graph, call), name=name)(), lambda: sum(one.is_completed() for one in states)


if __name__ == "__main__":
    job.main(run)
