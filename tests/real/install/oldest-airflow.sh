# The oldest supported Airflow, with everything as it was when that was released. Its constraints hold these three back.
"$UV" venv -q --allow-existing --python "$PYTHON" "$1"
# Airflow doesn't use jsonschema-rs, so that may be newer.
"$UV" pip install -q -p "$1" --exclude-newer 2025-09-27 --exclude-newer-package jsonschema-rs=2100-01-01 \
    -e '.[s3,gcs,azure,grpc,evals]' apache-airflow==3.1.0 \
    pyarrow==18.1.0 google-cloud-storage==2.19.0 numpy==1.26.4 docker duckdb pandas polars 'moto[server]' pytest pytest-timeout
