"""A rank on another host, which is a network namespace at the end of a veth pair.

Both ends are new namespaces with no route out. They run the chart's own scripts for SSH.
"""

import ctypes
import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.deploy.programs import CHART, needs, output, started
from tests.live import eventually, running
from tests.sharded import MODEL, TWO, assert_right, have_ended, ranks_of
from tests.whole_blocks import tokens

pytestmark = [
    pytest.mark.slow,
    needs("test-shards", "ip", "nsenter", "ssh", "sshd"),
    pytest.mark.skipif(os.geteuid() != 0, reason="Making network namespaces needs root."),
]

SCRIPTS = CHART / "files" / "shards"
NEAR, FAR = "10.200.0.1", "10.200.0.2"
CLONE_NEWNET = 0x40000000


@contextmanager
def own_network():
    """Move this thread, and so all that it starts, into a namespace that has only loopback."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as original:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            output("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


class FarHost:
    """Its sshd runs as a user who is not root, as in a pod."""

    def __init__(self, folder):
        self.home, key = folder / "home", folder / "key"
        self.home.mkdir()
        output("ssh-keygen", "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", key)
        (folder / "passwd").write_text(f"{pwd.getpwuid(0).pw_name}:x:7:7::{self.home}:/bin/sh\n")
        self.env = {"SHARDS_KEY": str(key), "TMPDIR": str(folder)}
        variables = " ".join(f"{name}={value}" for name, value in self.env.items())
        script = f"""mount --bind {folder}/passwd /etc/passwd
            exec env {variables} unshare --map-user=7 --map-group=7 {SCRIPTS}/sshd"""
        self._stack = ExitStack()
        command = "unshare", "--net", "--mount", "--ipc", "sh", "-c", script
        self._pid = self._stack.enter_context(started(folder, *command)).pid
        eventually(lambda: "listening" in (folder / "unshare.log").read_text())
        self._network = Path(f"/proc/{self._pid}/ns/net").readlink()
        output(*f"ip link add eth0 type veth peer name eth0 netns {self._pid}".split())
        for inside, address in (((), NEAR), (("nsenter", "-n", "-t", str(self._pid)), FAR)):
            output(*inside, "ip", "address", "add", f"{address}/30", "dev", "eth0")
            for link in ("lo", "eth0"):
                output(*inside, "ip", "link", "set", link, "up")

    def processes(self):
        """All but sshd itself."""
        found = []
        for process in psutil.process_iter():
            try:
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found += [process] * (process.pid != self._pid)
            except OSError:
                continue
        return found

    def rank(self):
        [rank] = [each for each in self.processes() if "rank_main" in " ".join(each.cmdline()[3:4])]
        return rank

    @contextmanager
    def cut_off(self):
        """Neither end is told: each sends its packets to a card that is not there."""
        ends = ((), FAR), (("nsenter", "-n", "-t", str(self._pid)), NEAR)
        for inside, other in ends:
            output(*inside, *f"ip neigh replace {other} dev eth0 lladdr 2:0:0:0:0:1".split())
        try:
            yield
        finally:
            for inside, other in ends:
                output(*inside, *f"ip neigh delete {other} dev eth0".split())

    def close(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._stack.close()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with own_network(), closing(FarHost(folder)) as far:
        env = {"HYDRA_LAUNCHER_EXEC": str(SCRIPTS / "ssh"), "HYDRA_IFACE": "eth0", **far.env}
        env |= {"UCX_TLS": "tcp,self", "AWS_SECRET_ACCESS_KEY": "stays here"}
        flags = "--shard-hosts", FAR, "--threads", "1", "--tune-s", "0"
        with running(folder / "data", *flags, env=env) as server:
            server.upload("far", MODEL, TWO)
            yield server, far


def test_a_rank_on_another_host_gets_its_part_and_none_of_the_server_s_secrets(hosts):
    server, far = hosts
    assert_right(server, "far", tokens(40, rows=3))
    ranks = server.get("/models/far").json()["shards"]["ranks"]
    assert [rank["device"] for rank in ranks] == ["cpu", f"host:{FAR}"]
    rank = far.rank()
    assert not any(str(server.data_dir) in each.path for each in rank.memory_maps())
    assert "AWS_SECRET_ACCESS_KEY" not in rank.environ()


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_cut_link_ends_the_group_on_both_sides_and_it_returns_with_the_link(hosts, in_a_run):
    server, far = hosts
    assert_right(server, "far", tokens(5))
    both = [*ranks_of(server), *(each for each in far.processes() if "sshd" not in each.name())]
    deaths = server.metric("duolane_worker_deaths_total", cause="killed")
    with ThreadPoolExecutor(1) as thread, far.cut_off():
        cut_short = thread.submit(server.predict, "far", tokens(9)) if in_a_run else None
        eventually(lambda: server.metric("duolane_worker_deaths_total", cause="killed") > deaths)
        eventually(lambda: have_ended(both))
    # It runs again if the link is back before the server gives up, and its caller is no suspect.
    assert not cut_short or cut_short.result().status_code in (200, 503)
    assert not server.metric("duolane_quarantined_requests_total")
    eventually(lambda: server.predict("far", tokens(5)).status_code == 200)
    assert_right(server, "far", tokens(5))


def test_a_rank_that_hangs_on_the_other_host_is_ended_there_and_replaced(hosts):
    server, far = hosts
    assert_right(server, "far", tokens(5))
    both, deaths = [*ranks_of(server), far.rank()], server.metric("duolane_worker_deaths_total")
    far.rank().suspend()
    assert server.predict("far", tokens(9)).status_code in (200, 503)
    eventually(lambda: have_ended(both))
    eventually(lambda: server.metric("duolane_worker_deaths_total") > deaths)
    eventually(lambda: server.predict("far", tokens(5)).status_code == 200)
    assert_right(server, "far", tokens(5))


def test_a_killed_server_leaves_nothing_on_either_host(hosts):
    server, far = hosts
    assert_right(server, "far", tokens(5))
    family = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    eventually(lambda: have_ended(family) and not far.processes())
