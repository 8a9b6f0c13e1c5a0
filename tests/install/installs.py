"""`./dev installs`. These take minutes and need root, so `./dev test` leaves them out."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]

# Logs a NaN, and looks for it in each place that tells of it.
MAIN_JOB = r"""
set -eu
cat >train.py <<'END'
import summaryd
writer = summaryd.SummaryWriter("runs/exp1")
for step, loss in enumerate([0.9, 0.5, float("nan")]):
    writer.add_scalar("loss", loss, step)
END
cat >look.py <<'END'
import json, re, subprocess, urllib.parse, urllib.request
serve = "summaryd serve --logdir logs --tls --listen 127.0.0.1:0 --tensorboard".split()
daemon = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
try:
    address = re.search(r"on (\S+),", daemon.stdout.readline())[1]
    job = f"SUMMARYD_ADDRESS={address} SUMMARYD_CREDENTIALS=job.json summaryd run python train.py"
    subprocess.run(job, shell=True, check=True)
    url = daemon.stdout.readline().split()[-1] + "data/plugin/numerics/ask?q="
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (run,) = json.load(opener.open(url + urllib.parse.quote('{"what": "overview"}')))["runs"]
    print("tab:", run["incidents"][0]["message"])
finally:
    daemon.terminate()
END
export SUMMARYD_SPOOL=$PWD/spool SUMMARYD_KEYS=$PWD/keys
summaryd --version
python train.py
summaryd alerts --logdir runs
summaryd token --address localhost --output job.json
timeout 120 python look.py
"""
ALERT = '"loss" is not finite at step 2'


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_main_job(*shell, **options):
    said = run(*shell, "-c", MAIN_JOB, **options)
    assert said.count(ALERT) == 2 and f"tab: {ALERT}" in said


def test_the_wheel_runs_where_nothing_was_built(tmp_path):
    (wheel,) = (REPO / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"summaryd/py.typed", "summaryd/_native.pyi"} <= set(names)
    codename = run("sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME").strip()
    if codename == "bookworm":
        floor = ".".join(re.search(r"manylinux_(\d+)_(\d+)", wheel.name).groups())
        assert f"glibc {floor}" in (REPO / "README.md").read_text()

    root = tmp_path / "root"
    mirror = run(
        "apt-get", "indextargets", "--format=$(REPO_URI)", f"Codename: {codename}"
    ).split()[0]
    run("debootstrap", "--variant=minbase", "--include=python3-venv", codename, root, mirror)
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")  # As an installer would.
    libraries = " ".join(path.name for path in root.glob("usr/lib/*/*.so*"))
    assert not re.search("grpc|protobuf|absl|isal|hwy|spdlog|curl|prometheus", libraries)
    wanted = (wheel, "tensorboard", "setuptools<81")
    run(sys.executable, "-m", "pip", "download", "--dest", root / "wheels", *wanted)
    inside = (
        "unshare",
        "--mount",
        "--net",
        "--pid",
        "--fork",
        f"--mount-proc={root}/proc",
        "sh",
        "-ec",
    )
    enter = f'ip link set lo up; mount --rbind /dev {root}/dev; exec chroot {root} "$@"'
    shell = (*inside, enter, "-", "env", "-i", "PATH=/venv/bin:/usr/bin", "sh")
    run(*shell, "-c", "python3 -m venv /venv && pip install --no-index /wheels/*.whl")
    assert_main_job(*shell)
    shutil.rmtree(root)


def test_pip_installs_the_last_commit(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", f"git+file://{REPO}", "tensorboard", "setuptools<81")
    path = f"{tmp_path}/venv/bin:{os.environ['PATH']}"
    assert_main_job("sh", cwd=tmp_path, env={**os.environ, "PATH": path})
