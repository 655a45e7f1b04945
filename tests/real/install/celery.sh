# Airflow as a cluster has it: Celery with Redis, PostgreSQL's drivers, OpenLineage and StatsD.
"$UV" venv -q --allow-existing --python "$PYTHON" "$1"
"$UV" pip install -q -p "$1" -e '.[s3]' 'apache-airflow[statsd]==3.3.2' 'celery[redis]==5.6.0' \
    apache-airflow-providers-celery==3.26.0 apache-airflow-providers-postgres==7.1.1 \
    apache-airflow-providers-openlineage==2.20.3
