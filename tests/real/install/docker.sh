# Debian's Docker Engine, unpacked and not installed: that would start a system daemon and add a second client.
apt-get update -q
apt-get install -qy --no-install-recommends iproute2 libseccomp2 libdevmapper1.02.1
mkdir -p "$1" && cd "$1"
apt-get download -q docker.io containerd runc tini
for package in *.deb; do dpkg-deb -x "$package" . && rm "$package"; done
