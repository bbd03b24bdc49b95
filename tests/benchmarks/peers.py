"""The systems that tinyflow is compared with, each in an environment of its own."""

import subprocess
import sys
from typing import NamedTuple


class Peer(NamedTuple):
    title: str
    requirements: str  # The first names the peer itself.


PEERS = {
    "luigi": Peer("Luigi", "luigi pandas"),
    "dbos": Peer("DBOS", "dbos"),
    "prefect": Peer("Prefect", "prefect pandas"),
    "joblib": Peer("joblib.Memory", "joblib pandas"),
    "redun": Peer("redun", "redun pandas"),
    "hamilton": Peer("Hamilton", "sf-hamilton pandas"),
    "dagster": Peer("Dagster", "dagster"),
    "airflow3": Peer("Airflow 3.4", "apache-airflow==3.4.* psycopg[binary] psycopg2-binary asyncpg"),
    "airflow2": Peer("Airflow 2.11", "apache-airflow==2.11.* psycopg2-binary"),
}


def title(system):
    return PEERS[system].title if system in PEERS else system


def install(name, cache):
    """The peer's interpreter. Its environment is kept; delete the folder to get a newer release."""
    folder, requirements = cache / name, PEERS[name].requirements
    python, receipt = folder / "bin" / "python", folder / "loader.txt"
    if not (python.exists() and receipt.exists() and receipt.read_text() == requirements):
        print(f"Installing {requirements} in {folder}", file=sys.stderr)
        subprocess.run(["uv", "venv", "-q", "--clear", "--no-project", "-p", sys.executable, folder], check=True)
        pip = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python]
        subprocess.run([*pip, *requirements.split()], check=True)
        receipt.write_text(requirements)
    return python


def install_tinyflow(root, folder):
    """The checkout as users install it. An editable install among the test tools takes longer to start."""
    python = folder / "bin" / "python"
    subprocess.run(["uv", "venv", "-q", "--clear", "--no-project", "-p", sys.executable, folder], check=True)
    pip = ["uv", "pip", "install", "-q", "--compile-bytecode", "--refresh-package", "tinyflow", "-p", python]
    subprocess.run([*pip, root, "pandas"], check=True)


def version(system, python):
    package = PEERS[system].requirements.split()[0].partition("=")[0] if system in PEERS else system
    code = f"from importlib.metadata import version; print({package!r}, version({package!r}))"
    return subprocess.check_output([python, "-c", code], text=True).strip()
