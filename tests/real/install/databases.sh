# PostgreSQL and Redis, for CeleryExecutor.
micromamba create -q -y -p "$1" -c conda-forge postgresql=18.6 redis-server=8.8.0
