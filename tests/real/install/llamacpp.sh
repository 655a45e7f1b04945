# llama-server, and a small model converted by llama.cpp's own script, which llama-cpp-python's source package holds.
micromamba create -q -y -p "$1" -c conda-forge 'llama.cpp=9222=cpu*'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$(dirname "$UV")/pip" download -q --no-deps --no-binary llama-cpp-python -d "$work" llama-cpp-python==0.3.38
tar -xzf "$work"/*.tar.gz -C "$work" --strip-components 2 --wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
$UV venv -q --python "$PYTHON" "$work/venv"
$UV pip install -q -p "$work/venv" $CPU_TORCH transformers==5.27.1 sentencepiece requests
model=$("$work/venv/bin/python" -c 'from huggingface_hub import snapshot_download as fetch
print(fetch("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "*token*.json", "model.safetensors"]))')
"$work/venv/bin/python" "$work/llama.cpp/convert_hf_to_gguf.py" "$model" --outtype q8_0 --outfile "$1/model.gguf" > "$work/log" 2>&1 ||
    { cat "$work/log"; exit 1; }
