# JetStream's server. Its declared dependencies would bring TensorFlow, which the mock engine doesn't need.
$UV venv -q --allow-existing --python "$PYTHON" "$1"
$UV pip install -q -p "$1" --no-deps google-jetstream==0.2.2
$UV pip install -q -p "$1" jax==0.10.2 flax==0.12.8 grpcio==1.86.1 protobuf==7.37.1 tiktoken prometheus-client shortuuid
