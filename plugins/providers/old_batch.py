# mypy: disable-error-code="import-not-found, misc"
"""`AwsBatchOperator`, which the amazon provider renamed along with one of its arguments."""

from __future__ import annotations

from typing import Any

from airflow.providers.amazon.aws.operators.batch import BatchOperator


class AwsBatchOperator(BatchOperator):
    def __init__(self, *, overrides: Any = None, container_overrides: Any = None, **kwargs: Any) -> None:
        if overrides and container_overrides:
            raise TypeError("AwsBatchOperator takes overrides or container_overrides, not both.")
        super().__init__(container_overrides=overrides or container_overrides, **kwargs)
