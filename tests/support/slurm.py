"""Debian's Slurm on three hosts that are namespaces of this one: `head`, `node1` and `node2`.

They share one private network, and the sandbox's folder as a cluster shares its homes. Each has its
own name, processes and /var/tmp. Each node sees only cgroups that were made for it.
"""

import contextlib
import ctypes
import os
import re
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for
from support.webhook import Webhook

NODES = ("node1", "node2")
ADDRESSES = {"head": "10.0.0.1", "node1": "10.0.0.2", "node2": "10.0.0.3"}
CONTROLLERS = ("freezer", "memory")

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/controller
SlurmctldPidFile=/var/tmp/slurmctld.pid
SlurmdPidFile=/var/tmp/slurmd.pid
SlurmdSpoolDir=/var/tmp/slurmd
SlurmdLogFile=/var/tmp/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
MessageTimeout=60
MinJobAge=0
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# The nodes claim more than the host has, so that many jobs run side by side.
SlurmdParameters=config_overrides
NodeName=node1 Port=6821 CPUs=32 RealMemory=64000
NodeName=node2 Port=6822 CPUs=32 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES
"""
CGROUP_CONF = "CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"


def _own_cgroup(controller):
    match = re.search(rf"^\d+:{controller}:/(.*)", Path("/proc/self/cgroup").read_text(), re.M)
    assert match, f"these tests need the {controller} controller of cgroup v1"
    return Path("/sys/fs/cgroup", controller, match[1])


def _remove_cgroup(top):
    def is_removed():
        with contextlib.suppress(OSError):  # A cgroup is busy until its last process is gone.
            for folder, _, _ in os.walk(top, topdown=False):
                os.rmdir(folder)
        return not top.exists()

    wait_for(is_removed, what=f"the removal of {top}")


class DistantWebhook(Webhook):
    """A post takes 0.1 s to arrive, as over TLS to a hosted service. Its sender must live so long.

    Each post gains `is_first`, which says that it opens its incident.
    """

    def answer(self, request):
        has_hung_up = select.select([request.connection], [], [], 0.1)[0]
        return (408, {}, "") if has_hung_up else super().answer(request)

    def accept(self, request, post):
        post["is_first"] = request.headers["X-Summaryd-Event"] == "opened"
        return super().accept(request, post)


class Host:
    """Its processes all end with its first one, which ends when this process closes a pipe."""

    def __init__(self, box, name, unshare, setup):
        self.box = box
        (box.path / name).mkdir()
        script = (
            f"hostname {name}; mount --bind hosts /etc/hosts; mount --bind {name} /var/tmp\n"
            f"{setup}\necho ready; while read -r; do :; done"
        )
        flags = ("--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
        self._holder = Child(box, [*unshare, *flags, "bash", "-ec", script])
        self._holder.read_line()
        pid = self._holder.process.pid
        self.network = f"/proc/{pid}/ns/net"
        self._enter = [
            *("nsenter", f"--target={pid}", "--net", "--uts", "--mount"),
            *(f"--pid=/proc/{pid}/ns/pid_for_children", "env", "-C", box.path),
        ]

    def start(self, *argv, env=None):
        return Child(self.box, [*self._enter, *argv], env)

    def run(self, *argv, env=None):
        """Returns the output of a command that must succeed."""
        done = subprocess.run(
            [*map(str, self._enter), *map(str, argv)],
            env={**self.box.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, (argv, done.stdout, done.stderr)
        return done.stdout.strip()

    def close(self):
        self._holder.finish(expect=None)


class Cluster:
    """Slurm, a webhook, and a `serve` that posts to it and takes the token in ~/job.json."""

    def __init__(self, box, cleanup):
        assert os.geteuid() == 0, "these tests need root"
        self.box, self._cleanup = box, cleanup
        self._write_config()
        addresses = "".join(f"; ip addr add {ip}/32 dev lo" for ip in ADDRESSES.values())
        self.head = self._add_host("head", ["unshare", "--net"], f"ip link set lo up{addresses}")
        self._start_munge()
        self.head.start("slurmctld", "-D")
        self.nodes = [self._add_node(name) for name in NODES]
        with ThreadPoolExecutor(1) as thread:
            self.webhook = thread.submit(self._make_webhook).result()
        cleanup.callback(self.webhook.close)
        box.token("--address", "head:7006")
        daemon = self.head.start(
            *(SUMMARYD, "serve", "--logdir", box.logdir, "--listen", "0.0.0.0:7006"),
            *("--webhook", self.webhook.url, "--lost-after", "3s"),
        )
        assert "listening on" in daemon.read_line()
        wait_for(lambda: self.head.run("sinfo", "-ho", "%t %D") == "idle 2", what="two idle nodes")

    def _write_config(self):
        folder, env = self.box.path, self.box.env
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text(CGROUP_CONF)
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        # PyTorch looks up the name of each peer by its IPv6 form.
        lines = (f"{ip} {name}\n::ffff:{ip} {name}\n" for name, ip in names.items())
        (folder / "hosts").write_text("".join(lines))
        for name in [name for name in env if re.match(r"(?i).*_proxy$|SBATCH_|SQUEUE_", name)]:
            del env[name]
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}:/usr/sbin"
        env.update(SLURM_CONF=str(folder / "slurm.conf"), HOME=str(folder), OMP_NUM_THREADS="1")

    def _add_host(self, name, unshare, setup):
        host = Host(self.box, name, unshare, setup)
        self._cleanup.callback(host.close)
        return host

    def _start_munge(self):
        folder = self.box.path
        self.head.run("mungekey", "--create", "--keyfile=munge.key")
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        # Without --force it refuses a folder that other users cannot enter.
        self.head.start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, what="munged")

    def _add_node(self, name):
        """Its cgroups lie below those of this process, so any limit on the tests still holds."""
        join, setup = "", "mount -t tmpfs cgroups /sys/fs/cgroup\n"
        for controller in CONTROLLERS:
            cgroup = Path(tempfile.mkdtemp(prefix="summaryd-test-", dir=_own_cgroup(controller)))
            self._cleanup.callback(_remove_cgroup, cgroup)
            join += f"echo $$ >'{cgroup}/cgroup.procs'; "
            setup += f"mount --mkdir -t cgroup -o {controller} none /sys/fs/cgroup/{controller}\n"
        unshare = [
            *("sh", "-ec", join + 'exec "$@"', "sh"),
            *("nsenter", f"--net={self.head.network}", "unshare", "--cgroup"),
        ]
        return self._add_host(name, unshare, f"{setup}slurmd -D -N {name} >&2 &")

    def _make_webhook(self):
        """Moves the calling thread into the cluster's network for good."""
        with open(self.head.network) as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        return DistantWebhook()

    def submit(self, name, script, *flags, env):
        """Returns the job's id. Its output is in NAME.out, in the sandbox."""
        (self.box.path / f"{name}.sh").write_text(script)
        return self.head.run(
            *("sbatch", "--parsable", f"--job-name={name}", f"--output={name}.out"),
            *("--open-mode=append", *flags, f"{name}.sh"),
            env=env,
        )

    def states(self, job_id):
        """The state of a job, or those of an array's tasks."""
        return set(self.head.run("squeue", "-h", "-tall", f"-j{job_id}", "-o%T").split())
