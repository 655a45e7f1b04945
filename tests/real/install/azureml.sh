# The server that Microsoft runs inside an online endpoint's container.
$UV venv -q --allow-existing --python "$PYTHON" "$1"
$UV pip install -q -p "$1" azureml-inference-server-http==1.5.1
