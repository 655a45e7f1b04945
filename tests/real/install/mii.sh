# DeepSpeed-MII on the CPU build of torch. It imports requests without declaring it.
$UV venv -q --allow-existing --python "$PYTHON" "$1"
DS_ACCELERATOR=cpu $UV pip install -q -p "$1" $CPU_TORCH deepspeed-mii==0.3.3 deepspeed==0.20.3 transformers==5.27.1 requests
