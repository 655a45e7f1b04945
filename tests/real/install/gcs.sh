# An emulator of Google Cloud Storage.
"$UV" venv -q --allow-existing --python "$PYTHON" "$1"
"$UV" pip install -q -p "$1" gcp-storage-emulator==2026.7.19
