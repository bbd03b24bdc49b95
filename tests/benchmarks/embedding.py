"""What capturing a sequential task costs, and how long drawing 1,000 tasks takes. Run it with no arguments."""

import os
import random
import tempfile
import time
from contextlib import redirect_stdout

from tinyflow import DAG, EmptyOperator, Engine, Graph, Spool, describe, task
from tinyflow_plugins.display.svg import draw
from tinyflow_plugins.runtime.capture import Capture

SHAPES = {
    "chain": lambda index: [index - 1],
    "fan": lambda index: [0],
    "tree": lambda index: [(index - 1) // 2],
    "layers": lambda index: random.choices(range(max(0, index - 60), index), k=2),
    "tangle": lambda index: random.choices(range(index), k=2),
}


def best(action, repeats):
    times = []
    for _ in range(repeats):
        began = time.thread_time()
        action()
        times.append(time.thread_time() - began)
    return min(times)


def main(engine):
    spool = Spool(engine.settings, "benchmark")
    _lock, output = spool.open()

    def capture():
        with Capture(spool, output.fd, print):
            pass

    print(f"capture of a silent task: {best(capture, 5000) * 1e6:.0f} µs")
    with DAG("chatty") as dag:
        task(lambda: [print(index) for index in range(100_000)] and None)()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        seconds = best(lambda: engine.run(dag), 1)
    print(f"a task that prints 100,000 lines: {seconds:.2f} s")
    for name, upstream in SHAPES.items():
        random.seed(0)
        with DAG(name) as dag:
            tasks = [EmptyOperator(task_id=f"t{index}") for index in range(1000)]
            for index, one in enumerate(tasks[1:], 1):
                [tasks[above] for above in set(upstream(index))] >> one
        graph = Graph(describe(dag, engine.settings)["graph"])
        print(f"drawing a {name}: {best(lambda graph=graph: draw(graph), 3) * 1000:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Engine(home) as engine:
        main(engine)
