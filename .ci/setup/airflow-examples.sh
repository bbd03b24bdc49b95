# Airflow's wheels, for the example DAGs inside them, and the packages that those import. Airflow is not installed.
export AIRFLOW_EXAMPLES=$scratch/airflow-examples
uv run --quiet --with pip python -m pip download --quiet --no-deps --dest "$AIRFLOW_EXAMPLES" \
    apache-airflow==2.11.2 apache-airflow-core==3.4.1 apache-airflow-providers-standard==1.23.0
uv pip install --quiet --target "$AIRFLOW_EXAMPLES/packages" httpx httpx2
uv pip install --quiet --target "$AIRFLOW_EXAMPLES/packages" --no-deps apache-airflow-providers-common-compat==1.24.0
