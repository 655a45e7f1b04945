# lm-evaluation-harness on the CPU build of torch.
$UV venv -q --allow-existing --python "$PYTHON" "$1"
$UV pip install -q -p "$1" $CPU_TORCH 'lm-eval[hf]==0.4.13'
