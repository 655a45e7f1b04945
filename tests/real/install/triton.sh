# NVIDIA's Triton, out of the PyTriton wheel, as a `tritonserver` command with the Python backend.
$UV venv -q --allow-existing --python "$PYTHON" "$1"
$UV pip install -q -p "$1" nvidia-pytriton==0.7.0 'numpy<2'

version=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
libpython=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
packages="$1/lib/python$version/site-packages"
triton="$packages/pytriton/tritonserver"

mkdir -p "$1/backends/python"
cp -R "$triton"/backends/python/* "$triton/python_backend_stubs/$version/triton_python_backend_stub" "$1/backends/python"
cat > "$1/bin/tritonserver" <<END
#!/bin/sh
export LD_LIBRARY_PATH="$packages/nvidia_pytriton.libs:$libpython"
exec "$triton/bin/tritonserver" --backend-directory "$1/backends" "\$@"
END
chmod +x "$1/bin/tritonserver"
