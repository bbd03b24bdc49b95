"""A seeded model test of the scheduler: random DAGs, random moves against them, and an oracle that judges each move.

specs      the model's own description of a DAG, and the file that it becomes
themes     what each seed dwells on
generate   random DAGs and edits
dag_head   the code of the tasks and callbacks, which write the ledger and wait at gates
ledger     what they wrote
snapshot   what the engine has on record
world      a real home, engine and scheduler, taken from one standstill to the next
rules      when a task may begin or be passed over, stated without the engine's code
history    what the oracle remembers of a run
oracle     the judge of what the scheduler does
actions    the judge of what a clear, mark or stop does to the record
player     the moves, and one game for each seed
fixes      ways to take a fix out of the engine, to show that the oracle would notice
run        the command for long runs
"""
