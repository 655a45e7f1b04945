# OGX, a server with OpenAI's and Anthropic's batch APIs. It needs Python 3.12.
micromamba create -q -y -p "$1" -c conda-forge python=3.12
$UV pip install -q -p "$1/bin/python" ogx==1.5.0
