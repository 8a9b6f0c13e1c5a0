"""Two hosts on a network of their own, each with its own name, spool and sshd if asked."""

import json
import os
import shlex
import shutil
import subprocess

from support.sandbox import UNSHARE, Child
from support.waiting import wait_for


class Host:
    def __init__(self, box, name, ip, within=()):
        self.box, self.name, self.ip = box, name, ip
        script = f"hostname {name} && ip link set lo up && echo ready && exec cat"
        unshare = [*within, "unshare"] if within else UNSHARE
        holder = Child(box, [*unshare, "--net", "--uts", "--mount", "sh", "-c", script])
        holder.read_line()
        self.pid = holder.process.pid
        self._user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self.enter = [
            *("nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", *self._user),
            *("env", "-C", box.path, f"SUMMARYD_SPOOL={box.path}/spool-{name}"),
        ]

    def sh(self, command):
        subprocess.run([*map(str, self.enter), "sh", "-ec", command], check=True)

    def start(self, *argv, env=None):
        return Child(self.box, [*self.enter, *argv], env)

    def python(self, code, env=None, launcher=()):
        return self.box.start(code, env, [*self.enter, *launcher])


class Network:
    """`desk` is where the user sits, and `node` is where the job runs."""

    def __init__(self, box):
        self.box = box
        for name in [name for name in box.env if name.lower().endswith("_proxy")]:
            del box.env[name]
        self.desk = Host(box, "desk", "10.0.0.1")
        self.node = Host(box, "node", "10.0.0.2", within=self.desk.enter)
        self.desk.sh(f"ip link add wire type veth peer name wire netns {self.node.pid}")
        keep = "cat > part && mv part post-$(date +%s%N)"
        box.configure([{"type": "command", "command": ["sh", "-c", keep]}], group_wait="500ms")
        names = box.path / "hosts"
        names.write_text("127.0.0.1 localhost\n10.0.0.1 desk\n10.0.0.2 node\n")
        for host in (self.desk, self.node):
            host.sh(f"ip addr add {host.ip}/24 dev wire; ip link set wire up")
            host.sh(f"mount --bind {shlex.quote(str(names))} /etc/hosts")

    def posts(self):
        """What the daemons on these hosts have sent. No webhook of the test's is within reach."""
        return [json.loads(path.read_text()) for path in sorted(self.box.path.glob("post-*"))]

    def cut(self):
        """Packets vanish, and neither end is told."""
        for host, other in ((self.desk, self.node), (self.node, self.desk)):
            host.sh(f"ip neigh replace {other.ip} lladdr 02:00:00:00:00:01 dev wire nud permanent")

    def heal(self):
        for host, other in ((self.desk, self.node), (self.node, self.desk)):
            host.sh(f"ip neigh del {other.ip} dev wire")

    def start_sshd(self, *settings):
        """Debian's, on `node`. Returns the command with which `desk` reaches it as "gpu"."""
        keys = self.box.path / "ssh"
        if not keys.exists():
            keys.mkdir()
            for name in ("host", "user"):
                subprocess.run(
                    ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / name], check=True
                )
            (keys / "known").write_text("node " + (keys / "host.pub").read_text())
            (keys / "config").write_text(
                f"Host gpu\n HostName node\n IdentityFile {keys}/user\n"
                f" UserKnownHostsFile {keys}/known\n BatchMode yes\n"
            )
            self.node.sh("mount -t tmpfs run /run; mkdir /run/sshd")
        options = (
            f"AuthorizedKeysFile={keys}/user.pub",
            "StrictModes=no",
            "PidFile=none",
            *settings,
        )
        self.sshd = self.node.start(
            *(shutil.which("sshd", path="/usr/sbin"), "-De", "-f/dev/null", f"-h{keys}/host"),
            *(f"-o{option}" for option in options),
        )
        wait_for(lambda: "listening" in self.sshd.stderr, what="sshd")
        return f"ssh -F {keys}/config"

    def stop_sshd(self):
        """Along with its sessions."""
        pid = self.sshd.process.pid
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            sessions = children.read().split()
        self.sshd.kill()
        for session in sessions:
            os.kill(int(session), 9)
