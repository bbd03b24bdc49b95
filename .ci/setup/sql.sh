# PostgreSQL and MariaDB servers, which tests/connections/test_hook_sql.py starts, and their drivers.
# The drivers stay out of the main environment: peewee imports any that it finds, which slows every process.
if ! command -v mariadbd >/dev/null || ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql mariadb-server >/dev/null
fi
export SQL_DRIVERS=$scratch/sql-drivers
uv pip install --quiet --target "$SQL_DRIVERS" 'psycopg[binary]' pymysql
