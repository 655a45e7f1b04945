# SeaweedFS, a real S3 server.
micromamba create -q -y -p "$1" -c conda-forge seaweedfs=4.18
