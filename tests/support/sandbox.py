"""Real trainers and daemons, with a spool and a loopback address of their own."""

import contextlib
import errno
import glob
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from summaryd._writer import program
from support.waiting import wait_for

REPO = Path(__file__).resolve().parents[2]
BUILD = REPO / "build" / "release"
SUMMARYD = shutil.which("summaryd", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
PRELUDE = "import os, signal, sys, summaryd\nnan, inf = float('nan'), float('inf')\n"
UNSHARE = ["unshare"] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user"]

# Runs each line of stdin as code, and answers with its value.
OBEY = """
import json
for line in sys.stdin:
    code = json.loads(line)
    try:
        compiled = compile(code, "<test>", "eval")
    except SyntaxError:
        compiled = compile(code, "<test>", "exec")
    print(json.dumps(eval(compiled), default=str), flush=True)
"""


def _toml_lines(table):
    return [f"{key} = {json.dumps(value)}" for key, value in table.items()]


def send_signal(pid, number):
    """Returns once a SIGSTOP or a SIGKILL has taken effect on every thread of the process."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
    if number in (signal.SIGSTOP, signal.SIGKILL):
        halted = {"Z", "X", "T"} if number == signal.SIGSTOP else {"Z", "X"}
        wait_for(lambda: _thread_states(pid) <= halted, what=f"signal {number} to halt {pid}")


def _thread_states(pid):
    states = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                stat = Path(f"/proc/{pid}/task/{thread}/stat").read_bytes()
                states.add(stat.rpartition(b")")[2].split()[0].decode())
    return states


class Child:
    """A process whose stderr goes to a file."""

    def __init__(self, sandbox, argv, env=None):
        self._log = sandbox.path / f"stderr-{len(sandbox.children)}"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*sandbox.prefix, *map(str, argv)],
                cwd=sandbox.path,
                env={**sandbox.env, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        sandbox.children.append(self)

    @property
    def stderr(self):
        return self._log.read_text(errors="replace")

    def read_line(self):
        line = self.process.stdout.readline()
        assert line, f"the process ended:\n{self.stderr}"
        return line

    def wait_for_stderr(self, text, count=1):
        try:
            wait_for(lambda: self.stderr.count(text) >= count)
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n{self.stderr}") from None

    def do(self, code):
        """Has a trainer run `code`, and returns its value."""
        print(json.dumps(textwrap.dedent(code).strip()), file=self.process.stdin, flush=True)
        return json.loads(self.read_line())

    def log(self, steps, offset=0):
        """Has a trainer log each step, plus `offset`, as its loss."""
        self.do(f"for step in {steps}: w.add_scalar('loss', step + {offset}, step)")

    def finish(self, expect=0):
        """Closes stdin, and waits for the exit."""
        self.stdout, _ = self.process.communicate(timeout=240)
        assert expect is None or self.process.returncode == expect, self.stderr
        return self

    def signal(self, number):
        if self.process.poll() is None:
            send_signal(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Sandbox:
    def __init__(self, path):
        self.path = Path(path).resolve()
        self.spool = self.path / "spool"
        self.logdir = self.path / "logs"
        # Clients never connect from such an address, so its port stays free across restarts.
        self.host = "127.{}.{}.{}".format(*random.SystemRandom().sample(range(2, 250), 3))
        self.address = f"{self.host}:7006"
        foreign = ("SUMMARYD_", "SLURM_", "OMPI_", "PMI", "MASTER_", "RANK", "WORLD_SIZE")
        foreign += ("HOROVOD_", "LOCAL_", "NODE_RANK", "JOB_COMPLETION_", "TF_CONFIG")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env["SUMMARYD_SPOOL"] = str(self.spool)
        self.env["SUMMARYD_KEYS"] = str(self.path / "keys")
        self.env["XDG_STATE_HOME"] = str(self.path / "state")
        self.prefix = []
        self.children = []

    def start(self, code, env=None, launcher=()):
        script = self.path / f"train{len(self.children)}.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        return Child(self, [*launcher, sys.executable, script], env)

    def run(self, code, expect=0, **options):
        return self.start(code, **options).finish(expect)

    def trainer(self, arguments="'run'", env=None, launcher=()):
        """A trainer with the writer `w`, which takes its orders from Child.do()."""
        child = self.start(f"w = summaryd.SummaryWriter({arguments})\n{OBEY}", env, launcher)
        child.do("None")
        return child

    def configure(self, receivers=(), rules=(), **top):
        """Writes the config file of later daemons and trainers. Returns its path."""
        path = self.path / "alerts.toml"
        lines = _toml_lines({"group_wait": "0s", **top})
        for name, tables in (("receiver", receivers), ("rule", rules)):
            for table in tables:
                lines += [f"[[{name}]]", *_toml_lines(table)]
        path.write_text("\n".join(lines))
        self.env["SUMMARYD_CONFIG"] = str(path)
        return path

    def token(self, *flags, name="job.json"):
        """Returns the environment of a job that has it."""
        address = () if "--address" in flags else ("--address", self.address)
        self.cli("token", *address, "--output", name, *flags)
        return {"SUMMARYD_CREDENTIALS": str(self.path / name)}

    def attach(self, *arguments, launcher=()):
        """Returns once it has caught up."""
        child = Child(self, [*launcher, SUMMARYD, "attach", *arguments])
        child.folder = Path(child.read_line().rstrip().rsplit(" ", 1)[1])
        child.wait_for_stderr("caught up")
        return child

    def use_daemon(self):
        """From now on, trainers send to this sandbox's address."""
        self.env["SUMMARYD_ADDRESS"] = self.address

    def serve(self, *flags):
        self.use_daemon()
        argv = [SUMMARYD, "serve", "--logdir", self.logdir, "--listen", self.address, *flags]
        daemon = Child(self, argv)
        assert "listening on" in daemon.read_line()
        return daemon

    def cli(self, *arguments, expect=0, env=None):
        return Child(self, [SUMMARYD, *arguments], env).finish(expect)

    def _ask(self, *arguments, expect=0):
        """Tests poll this, so it leaves out the command's Python, which takes most of the time."""
        return json.loads(Child(self, [program.PATH, *arguments, "--json"]).finish(expect).stdout)

    def alerts(self, logdir=".", *filters):
        return self._ask("alerts", "--logdir", logdir, *filters)

    def status(self):
        return self._ask("status", expect=None)

    def helpers(self):
        """The ids of the helpers that work on this sandbox's spool."""
        pids = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = (entry / "cmdline").read_bytes().split(b"\0")
                if words[1:2] == [b"helper"] and words[2].startswith(bytes(self.path) + b"/"):
                    pids.append(int(entry.name))
        return pids

    def signal_helpers(self, number):
        pids = self.helpers()
        for pid in pids:
            send_signal(pid, number)
        return pids

    def kill_helpers(self):
        pids = set(self.signal_helpers(signal.SIGKILL))
        wait_for(lambda: not pids & set(self.helpers()))

    def abandon_job(self, steps):
        """Leaves those steps in the spool, from a job that was killed along with its helper."""
        trainer = self.trainer()
        self.signal_helpers(signal.SIGSTOP)
        trainer.log(steps)
        trainer.kill()
        self.kill_helpers()

    def spooled(self, pattern):
        """`Path.glob` raises if the helper deletes a folder meanwhile."""
        found = glob.glob(pattern, root_dir=self.spool, recursive=True)
        return [self.spool / path for path in found]

    def wait_until_delivered(self):
        wait_for(lambda: not self.spooled("job-*/stream-*"), what="an empty spool")

    def mount_small_disk(self, folder, size):
        """Gives later processes a small disk at `folder`. Returns its path as seen from here."""
        folder.mkdir()
        script = f"mount -t tmpfs -o size={size} small '{folder}' && echo ready && exec cat"
        holder = Child(self, [*UNSHARE, "--mount", "sh", "-c", script])
        holder.read_line()
        pid = holder.process.pid
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self.prefix = [
            "nsenter",
            f"--target={pid}",
            "--mount",
            "--root",
            *user,
            "env",
            "-C",
            self.path,
        ]
        return Path(f"/proc/{pid}/root{folder}")

    def close(self):
        for child in self.children:
            child.kill()
            for pipe in (child.process.stdin, child.process.stdout):
                with contextlib.suppress(OSError):
                    pipe.close()
        self.kill_helpers()


def delete_in_use(folder):
    """A running daemon or helper may add a file to a folder just as that is being emptied."""

    def try_to_delete():
        try:
            shutil.rmtree(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise
            return not folder.exists()
        return True

    assert folder.exists()
    wait_for(try_to_delete, what=f"the deletion of {folder}")


def fill_disk(folder):
    """Takes every free block. Returns the file to delete."""
    filler = folder / "filler"
    with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler
