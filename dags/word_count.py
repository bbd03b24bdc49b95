"""Finds the most common words in the documentation that ships with Python: `tinyflow dags run word_count`."""

import importlib
import re
from collections import Counter

from tinyflow import DAG, BashOperator, Param, task

MODULES = ["argparse", "decimal", "difflib", "json", "sqlite3"]

with DAG("word_count", params={"top": Param(5, type="integer", minimum=1)}, doc_md=__doc__) as dag:

    @task
    def count(module):
        parts = [importlib.import_module(module), *vars(importlib.import_module(module)).values()]
        text = " ".join(part.__doc__ for part in parts if isinstance(part.__doc__, str))
        return Counter(re.findall(r"[a-z]{6,}", text.lower()))

    @task
    def rank(counts, params):
        total = sum(map(Counter, counts), Counter())
        return ", ".join(f"{word} ({times})" for word, times in total.most_common(params["top"]))

    BashOperator(
        task_id="report",
        bash_command='echo "Most common on {{ ds }}: $WORDS"',
        env={"WORDS": rank(count.expand(module=MODULES))},
    )

if __name__ == "__main__":
    dag.run()
