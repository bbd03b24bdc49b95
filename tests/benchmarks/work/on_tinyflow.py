import job

from tinyflow import DAG, task


def build(name, graph):
    with DAG(name) as dag:
        if name == "mapped":
            items = task(lambda: [1] * (len(graph) - 2), task_id="items")()
            results = task(lambda value: job.add(value), task_id="each").expand(value=items)
            task(lambda values: job.add(*values), task_id=f"t{len(graph) - 1}")(results)
        else:
            step = task(job.add)
            job.evaluate(graph, lambda index, above: step.override(task_id=f"t{index}")(*above))
    return dag


def run(name, graph, mode):
    dag = build(name, graph)
    done = dag.run(executor="local") if mode == "process" else dag.run()
    return done.result(f"t{len(graph) - 1}"), lambda: sum(one.state == "success" for one in done.tasks())


def peak_megabytes():
    """Not `ru_maxrss`, which starts at that of the process that started this one."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


if __name__ == "__main__":
    job.main(run, lambda: {"megabytes": peak_megabytes()})
