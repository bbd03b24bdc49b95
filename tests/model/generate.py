"""Random DAGs, and random edits to them."""

from dataclasses import replace

from model.specs import RUN_TIMEOUT, DagSpec, Kind, TaskSpec

KIND_WEIGHTS = {Kind.WORK: 6, Kind.LIST: 1, Kind.BRANCH: 1, Kind.SHORT_CIRCUIT: 1, Kind.SETUP: 2}
UNUSUAL_RULES = "all_done all_failed always none_failed none_failed_min_one_success one_failed one_success".split()
CAN_BE_MAPPED = (Kind.WORK, Kind.BRANCH, Kind.SHORT_CIRCUIT)


def chance(random, probability):
    return random.random() < probability


def random_dag(random, theme):
    weights = KIND_WEIGHTS | theme.kinds
    tasks = []
    open_setups = []
    for number in range(random.choice(theme.sizes)):
        (kind,) = random.choices(list(weights), list(weights.values()))
        if number == 0 and chance(random, weights[Kind.SETUP] / 6):
            kind = Kind.SETUP
        tasks.append(random_task(random, theme, f"t{len(tasks)}", kind, tasks))
        if kind == Kind.SETUP and chance(random, 0.85):
            open_setups.append(tasks[-1])
        elif open_setups and chance(random, 0.25):
            tasks.append(random_teardown(random, open_setups.pop(), tasks))
    while open_setups:
        tasks.append(random_teardown(random, open_setups.pop(), tasks))
    return DagSpec(
        tuple(tasks),
        days=random.choice(theme.days),
        max_active_runs=random.choice([1, 1, 2, 16]),
        max_active_tasks=random.choice([1, 2, 16, 16]),
        timeout=random.choice([None, None, RUN_TIMEOUT]),
    )


def random_task(random, theme, task_id, kind, earlier):
    task = TaskSpec(
        task_id,
        kind,
        upstream=random_parents(random, earlier),
        retries=random.choice(theme.retries),
        depends_on_past=chance(random, theme.depends_on_past),
        lingers=chance(random, 0.4),
        slow_callbacks=chance(random, 0.2),
    )
    if kind in CAN_BE_MAPPED and chance(random, theme.mapped):
        task = with_mapping(random, task, earlier)
    if task.upstream and kind != Kind.SETUP and chance(random, 0.3):
        task = replace(task, rule=random.choice(UNUSUAL_RULES))
    return task


def random_parents(random, earlier):
    """Mostly the task just before, so that chains grow deep."""
    parents = [task.task_id for task in earlier[:-1] if chance(random, 0.2)]
    if earlier and chance(random, 0.8):
        parents.append(earlier[-1].task_id)
    return tuple(parents)


def random_teardown(random, setup, earlier):
    later = earlier[earlier.index(setup) + 1 :]
    parents = (setup.task_id, *random_parents(random, later))
    retries = random.choice([0, 0, 1])
    return TaskSpec(f"t{len(earlier)}", Kind.TEARDOWN, parents, retries=retries, lingers=chance(random, 0.4))


def with_mapping(random, task, earlier):
    lists = [other.task_id for other in earlier if other.kind == Kind.LIST]
    if not lists or chance(random, 0.3):
        return replace(task, width=random.randint(2, 3))
    source = random.choice(lists)
    return replace(task, source=source, upstream=tuple(sorted({*task.upstream, source})))


def random_edit(random, theme, spec):
    """The next version of a DAG, or None if the edit that was drawn does not fit it."""
    edit = random.choice([switch_mapping, switch_mapping, add_task, remove_task])
    return edit(random, theme, spec)


def switch_mapping(random, theme, spec):
    """Make a mapped task plain, or a plain one mapped."""
    candidates = [task for task in spec.tasks if task.kind == Kind.WORK]
    if not candidates:
        return None
    mapped = [task for task in candidates if task.is_mapped]
    if mapped and chance(random, 0.7):
        candidates = mapped
    task = random.choice(candidates)
    tasks = list(spec.tasks)
    position = tasks.index(task)
    if task.is_mapped:
        tasks[position] = replace(task, width=None, source=None)
    else:
        tasks[position] = with_mapping(random, task, tasks[:position])
    return spec.edited(tasks)


def add_task(random, theme, spec):
    position = random.randint(0, len(spec.tasks))
    earlier = list(spec.tasks[:position])
    later = list(spec.tasks[position:])
    added = random_task(random, theme, f"t{len(spec.tasks) + len(spec.removed)}", Kind.WORK, earlier)
    if later and chance(random, 0.6):
        later[0] = replace(later[0], upstream=(*later[0].upstream, added.task_id))
    return spec.edited([*earlier, added, *later])


def remove_task(random, theme, spec):
    candidates = spec.of_kind(Kind.WORK)
    if len(candidates) < 2:
        return None
    gone = spec[random.choice(candidates)]
    tasks = []
    for task in spec.tasks:
        if gone.task_id in task.upstream:
            parents = {*task.upstream, *gone.upstream} - {gone.task_id}
            tasks.append(replace(task, upstream=tuple(sorted(parents))))
        elif task != gone:
            tasks.append(task)
    return spec.edited(tasks, removed=(*spec.removed, gone.task_id))
