# The oldest supported Airflow, with its dependencies as they were when it was released, and the pyarrow that it pins.
"$UV" venv -q --allow-existing --python "$PYTHON" "$1"
"$UV" pip install -q -p "$1" --exclude-newer 2025-09-27 apache-airflow==3.1.0
"$UV" pip install -q -p "$1" -e . apache-airflow==3.1.0 pyarrow==18.1.0 pytest pytest-timeout
