# The oldest supported Airflow, with everything as it was when that was released. Its constraints hold these three back.
"$UV" venv -q --allow-existing --python "$PYTHON" "$1"
"$UV" pip install -q -p "$1" --exclude-newer 2025-09-27 -e '.[s3,gcs,azure,grpc,docker,evals]' apache-airflow==3.1.0 \
    pyarrow==18.1.0 google-cloud-storage==2.19.0 numpy==1.26.4 duckdb pandas polars pytest pytest-timeout
