"""The manual's snippets, run as they stand. Those in TOML are in e2e/rules_test.py."""

import inspect
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import summaryd
from support import events
from support.sandbox import REPO, Child
from support.waiting import wait_for

PAGES = {path.name: path for path in (REPO / "README.md", *sorted(REPO.glob("docs/*.md")))}
BIN = Path(sys.executable).parent


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


# What the Python snippets take for granted.
GIVEN = {
    "README.md": """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
batches = [(torch.ones(1), torch.ones(1))]
train_step = lambda x, y: (model(x) - y).sum()
""",
    "watch.md": """
import collections, glob, lightning, transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        block = torch.nn.Sequential(collections.OrderedDict(fc=torch.nn.Linear(2, 1)))
        self.blocks = torch.nn.Sequential(block)
    def forward(self, x):
        return self.blocks(x)
model, args = Model(), transformers.TrainingArguments("out")
optimizer = torch.optim.SGD(model.parameters())
q = k = gate = torch.ones(2, 2)
batches = [(q * nan, torch.ones(2, 1))]
class path:
    __fspath__ = lambda self: glob.glob("runs/exp1/*.pt")[0]
path = path()
""",
    "jax.md": "import jax\nones = jax.numpy.ones(1)\nw = summaryd.SummaryWriter('run')",
    "alerts.md": "",
    "pytorch-writer.md": "",
}
AFTERWARDS = {
    "jax.md": "train_step({'w': ones}, -ones)\n"
    "gradients({'dense': {'kernel': ones}}, ones * nan, 1)"
}


def is_from_an_example(snippet):
    def squeezed(text):
        return " ".join(text.split())

    return any(
        squeezed(snippet) in squeezed(path.read_text()) for path in REPO.glob("examples/**/*.py")
    )


@pytest.mark.parametrize(
    "page",
    [
        name
        for name, path in PAGES.items()
        if blocks(path.read_text(), "python") and name != "walkthrough.md"  # It has its own test.
    ],
)
def test_python(box, page):
    snippets = [
        one for one in blocks(PAGES[page].read_text(), "python") if not is_from_an_example(one)
    ]
    if page == "tensorflow.md":  # They are parts of the examples, which tf/examples_test.py runs.
        code = "".join(path.read_text() for path in REPO.glob("examples/tf/*.py"))
        calls = [call for one in snippets for call in re.findall(r"summaryd\.\w+\(.*", one)]
        assert calls and all(call in code for call in calls)
        return
    if page == "logging.md":
        (signature,) = snippets
        documented = eval("(lambda " + signature.partition("(")[2].rstrip(")\n") + ": 0)")
        actual = inspect.signature(summaryd.SummaryWriter.__init__).parameters
        assert [
            (p.name, p.default, p.kind) for p in inspect.signature(documented).parameters.values()
        ] == [(p.name, p.default, p.kind) for p in list(actual.values())[1:]]
        return
    box.run("\n".join(["import torch", GIVEN[page], *snippets, AFTERWARDS.get(page, "")]))
    assert len(box.alerts(".", "--severity", "warning")) == (page != "pytorch-writer.md")


SECTIONS = {
    f"{name}:{section.partition(chr(10))[0]}": "".join(blocks(section, "sh"))
    for name, path in PAGES.items()
    for section in re.split(r"\n## ", path.read_text())
    if blocks(section, "sh")
}
# By the start of a line: those that install, build or test, and one whose program Debian 12 lacks.
NOT_RUN = ("./dev", "sudo", "cmake", "grpcurl", "pytest")
# The commands that go on, and what each says once it is up.
SERVERS = {
    "summaryd serve": "listening",
    "summaryd attach": "following",
    "summaryd tensorboard": "TensorBoard is at",
    "tensorboard": None,
    "ssh": None,
}


@pytest.fixture
def desk(box, network):
    """As the manual imagines it: the README's script and config, a run, and `gpu` by ssh."""
    readme = PAGES["README.md"].read_text()
    (box.path / "train.py").write_text(blocks(readme, "python")[0])
    (box.path / "bin").mkdir()
    ssh = network.start_sshd()
    # The account and its home are the test's.
    (box.path / "bin/ssh").write_text(
        f'#!/bin/bash\nset -- "${{@/me@/}}"; [ "${{@: -1}}" = sh ] && set -- "${{@:1:$#-1}}" '
        f'HOME={box.path} sh\nexec /usr/bin/{ssh} "$@"'
    )
    (box.path / "bin/ssh").chmod(0o755)
    box.env["PATH"] = f"{box.path}/bin:{BIN}:{box.env['PATH']}"
    box.run(blocks(readme, "python")[0])
    names = ("-subj", "/CN=desk", "-addext", "subjectAltName=DNS:desk.example.org")
    files = ("-keyout", "key.pem", "-out", "fullchain.pem")
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files],
        cwd=box.path,
        check=True,
        capture_output=True,
    )
    (box.path / "issuer.pem").symlink_to("fullchain.pem")
    return network.desk


@pytest.mark.parametrize(
    "section",
    [name for name, text in SECTIONS.items() if not text.startswith(NOT_RUN)],
)
def test_shell(box, network, desk, section):
    lines = SECTIONS[section].splitlines()
    if "no route" in section:
        lines.append("SUMMARYD_CREDENTIALS=job.json python train.py")
    for line in lines:
        host = network.node if line.startswith("SUMMARYD_CREDENTIALS") else desk
        child = host.start("sh", "-c", f"exec env {line}")
        command = re.sub(r"^\w+=\S+ ", "", line)
        server = next((name for name in SERVERS if command.startswith(name)), None)
        if server is None:
            child.finish(1 if line.startswith("summaryd check") else 0)
        elif SERVERS[server]:
            assert SERVERS[server] in child.read_line()
        elif server == "tensorboard":
            child.wait_for_stderr("http://localhost")
    if any(line.startswith("SUMMARYD_CREDENTIALS=job") or " attach " in line for line in lines):
        wait_for(lambda: [alert["step"] for alert in box.alerts("logs")] == [2])
        assert events.steps_up_to(2, next(box.logdir.rglob("exp1"))) == [0, 1, 2]


def test_the_systemd_unit(box, desk, network):
    unit = box.path / "summaryd.service"
    text = (REPO / "examples/summaryd.service").read_text()
    unit.write_text(
        text.replace("/opt/summaryd/bin", str(BIN)).replace("/var/lib/summaryd", str(box.path))
    )
    assert Child(box, ["systemd-analyze", "verify", unit]).finish().stderr == ""
    job = box.token("--address", "desk")
    daemon = desk.start(*shlex.split(re.search("ExecStart=(.*)", unit.read_text())[1]))
    daemon.read_line()
    daemon.signal(signal.SIGHUP)
    daemon.wait_for_stderr("reloaded")
    network.node.start(sys.executable, "train.py", env=job).finish()
    daemon.signal(signal.SIGTERM)
    daemon.finish()
    assert events.steps(box.logdir / "runs/exp1") == [0, 1, 2]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    plain = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in plain}


def test_every_link_leads_somewhere_and_every_folder_is_in_the_architecture():
    for page in PAGES.values():
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), (
                page.name,
                target,
                anchor,
            )
    listed = set(re.findall(r"`((?:runtime|summaryd)/\w+)`", PAGES["architecture.md"].read_text()))
    assert listed == {
        str(path.relative_to(REPO))
        for top in ("runtime", "summaryd")
        for path in (REPO / top).iterdir()
        if path.is_dir()
    }
