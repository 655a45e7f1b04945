# PostgreSQL with pgvector, and MariaDB with Airflow's hook and its default driver.
micromamba create -q -y -p "$1" -c conda-forge postgresql=18.6 pgvector=0.8.1 mariadb-connector-c=3.4.8
# conda-forge has no MariaDB server. Debian's is only unpacked, so that no service is started.
cd "$1"
apt-get update -qq
apt-get download -qq mariadb-server-core liburing2 libnuma1 libaio1
for package in *.deb; do dpkg -x "$package" mariadb && rm "$package"; done
MYSQLCLIENT_CFLAGS="-I$1/include/mariadb" MYSQLCLIENT_LDFLAGS="-L$1/lib/mariadb -lmariadb -Wl,-rpath,$1/lib/mariadb" \
    "$UV" pip install -q --no-cache --no-deps --python "$PYTHON" --target python mysqlclient pymysql apache-airflow-providers-mysql
