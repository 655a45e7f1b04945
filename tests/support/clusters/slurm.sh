# A Slurm of two nodes, and an sshd on each. `slurm.py` has written the configuration files.
patiently() { for _ in $(seq 300); do "$@" >>waiting.log 2>&1 && return; sleep 0.2; done; exit 1; }

mount --make-rprivate /
mkdir changes work state spool spool/node-1 spool/node-2
mount -t overlay -o "lowerdir=$1/usr:/usr" overlay /usr
mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/changes,workdir=$PWD/work" overlay /etc
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/munge /run/sshd /etc/slurm
cp slurm.conf gres.conf /etc/slurm
hostname localhost
id sshd || echo 'sshd:x:990:65534::/run/sshd:/usr/sbin/nologin' >>/etc/passwd

munged --force --foreground --key-file "$PWD/munge.key" --seed-file "$PWD/munge.seed" >munge.log 2>&1 &
patiently munge --no-input
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D -N node-1 >slurmd.log 2>&1 &
/usr/sbin/sshd -D -e -f "$PWD/sshd-1.conf" >sshd.log 2>&1 &

ip netns add second
ip link add second type veth peer name eth0 netns second
ip link set second master lan up
on_second() { nsenter --net=/run/netns/second "$@"; }
on_second sh -ec 'ip link set lo up; ip addr add 192.0.2.254/24 dev eth0; ip link set eth0 up'
on_second slurmd -D -N node-2 >slurmd-2.log 2>&1 &
on_second /usr/sbin/sshd -D -e -f "$PWD/sshd-2.conf" >sshd-2.log 2>&1 &
patiently srun --immediate=5 --partition=pair --nodes=2 true
touch ready
cat
