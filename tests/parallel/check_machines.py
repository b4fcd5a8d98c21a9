"""Two machines, as network namespaces that are joined by a cable and reach nothing else."""

import os
import subprocess
import sys

import pytest

# Both names resolve to loopback, as on Debian, and so does the master's address on the master itself.
_TWO_MACHINES = """
set -e
unshare --net --uts sh -c '
    hostname localhost; ip link set lo up
    until ip address add 10.9.0.2/24 dev far 2>/dev/null; do sleep 0.1; done; ip link set far up
    RANK=1 MASTER_ADDR=10.9.0.1 exec "$0" -c "$1"' "$0" "$1" &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
"$0" -c 'import socket; socket.sethostname("127.0.1.1")'
ip link set lo up
ip link add near type veth peer name far netns $!
ip address add 10.9.0.1/24 dev near; ip link set near up
RANK=0 MASTER_ADDR=127.0.1.1 "$0" -c "$1"
wait $!
"""
_RANK = """
import os
from burnish.distributed.world import world

found = world().gather((os.environ["GLOO_SOCKET_IFNAME"], world().num_machines))
assert found == [("near", 2), ("far", 2)], found
world().barrier()
"""
_APART = ["unshare", "--map-root-user", "--net", "--uts"]


def test_machines_whose_names_resolve_to_loopback_find_each_other():
    cable = f"{' '.join(_APART)} ip link add near type veth peer name far"
    if subprocess.run(cable, shell=True, capture_output=True).returncode:
        pytest.skip("this needs network namespaces, veth and iproute2")
    env = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"} | {
        "WORLD_SIZE": "2",
        "MASTER_PORT": "2950",
    }
    subprocess.run(["timeout", "240", *_APART, "sh", "-c", _TWO_MACHINES, sys.executable, _RANK], env=env, check=True)
