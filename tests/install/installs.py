"""`./dev installs`. These take minutes and need root, so `./dev test` leaves them out."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
CONDA = REPO / "build/conda"
WHEELS = sorted((REPO / "dist").glob("*.whl"))
VIEWER = ("tensorboard", "setuptools<81")
FROM_DIST = ("--find-links", REPO / "dist", "summaryd")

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
ALERT = '"loss" is NaN'


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_main_job(*shell, **options):
    said = run(*shell, "-c", MAIN_JOB, **options)
    assert said.count(ALERT) == 2 and f"tab: {ALERT}" in said


# The newest symbols that RHEL 8 has, in each library that a wheel may take from the host.
GLIBC = {"GLIBC": (2, 28)}
ON_THE_HOST = {
    **dict.fromkeys(("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"), GLIBC),
    **dict.fromkeys(("librt.so.1", "libresolv.so.2", "ld-linux-x86-64.so.2"), GLIBC),
    "libgcc_s.so.1": {"GCC": (7, 0, 0)},
    "libstdc++.so.6": {"GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11)},
}


@pytest.mark.parametrize("tag", ["cp310-cp310", "cp311-cp311", "cp312-abi3"])
def test_a_wheel_needs_nothing_that_rhel_8_lacks(tmp_path, tag):
    (wheel,) = (one for one in WHEELS if one.name.endswith(f"{tag}-manylinux_2_28_x86_64.whl"))
    assert wheel.stat().st_size < 40e6
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert all((tmp_path / "summaryd" / name).exists() for name in ("py.typed", "_native.pyi"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if bytes(CONDA) in path.read_bytes()] == []
    binaries = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    assert len(binaries) > 10
    for binary in binaries:
        dynamic = run("readelf", "--dynamic", binary)
        assert "RUNPATH" not in dynamic  # It would hide the libstdc++ of conda's Python.
        (folder,) = re.findall(r"rpath: \[\$ORIGIN/(.*)\]", dynamic)
        for name in re.findall(r"Shared library: \[(.*)\]", dynamic):
            assert name in ON_THE_HOST or (binary.parent / folder / name).exists(), binary
        for needs in run("readelf", "--version-info", binary).split("File: ")[1:]:
            if newest := ON_THE_HOST.get(needs.split()[0]):
                for symbols in re.findall(r"Name: (\S+)", needs):
                    family, version = symbols.split("_", 1)
                    assert tuple(map(int, version.split("."))) <= newest[family], binary
    (module,) = tmp_path.glob("summaryd/_native*.so")
    assert run("nm", "--dynamic", "--defined-only", module).split()[2::3] == ["PyInit__native"]


@pytest.fixture(scope="module")
def old_host(tmp_path_factory):
    """A root with glibc 2.28, GCC 8's libraries, a shell and Python 3.10. Gives it and its `sh`."""
    root, tools = tmp_path_factory.mktemp("root"), CONDA / "old-tools"
    shutil.copytree(CONDA / "old-host/x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", True)
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(CONDA / "old-host/lib" / name, root / "lib64")
    for name in ("bin", "dev", "etc", "proc", "tmp", "var/tmp", str(tools)[1:]):
        (root / name).mkdir(parents=True)
    (root / "bin/sh").symlink_to(tools / "bin/bash")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    platforms = [f"--platform=manylinux{name}_x86_64" for name in ("_2_28", "2014")]
    download = (tools / "bin/pip", "download", "--only-binary=:all:", *platforms)
    run(*download, "--dest", root / "wheels", *FROM_DIST, *VIEWER)
    enter = f"""
        ip link set lo up
        mount --rbind /dev {root}/dev
        mount --bind {tools} {root}{tools}
        exec chroot {root} "$@"
    """
    unshare = ("unshare", "--mount", "--net", "--pid", "--fork", f"--mount-proc={root}/proc")
    clean = (tools / "bin/env", "-i", f"PATH=/venv/bin:{tools}/bin", "/bin/sh")
    shell = (*unshare, "sh", "-ec", enter, "-", *clean)
    run(*shell, "-c", "python -m venv /venv && /venv/bin/pip install --no-index /wheels/*.whl")
    yield root, shell
    shutil.rmtree(root)


def test_the_main_job_runs_under_glibc_2_28(old_host):
    _, shell = old_host
    ask = """python -c 'import os; print(os.confstr("CS_GNU_LIBC_VERSION"))' """
    assert run(*shell, "-c", ask) == "glibc 2.28\n"
    assert_main_job(*shell)


POST_OVER_HTTPS = r"""
cat >https.py <<'END'
import http.server, ssl, subprocess, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/issuer.pem", "/issuer.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
open("https.toml", "w").write('[[receiver]]\ntype = "webhook"\nurl = "https://localhost/"')
subprocess.run("summaryd config test https.toml".split())
END
python https.py
"""


@pytest.mark.parametrize(
    "bundle",
    [
        "etc/ssl/certs/ca-certificates.crt",
        "etc/pki/tls/certs/ca-bundle.crt",
        "etc/ssl/ca-bundle.pem",
    ],
)
def test_https_finds_the_issuers_of_debian_rhel_and_suse(old_host, bundle):
    root, shell = old_host
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"),
        *("-keyout", root / "issuer.key", "-out", root / "issuer.pem"),
    )
    assert "ok  HTTP 200" not in run(*shell, "-c", POST_OVER_HTTPS)
    (root / bundle).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(root / "issuer.pem", root / bundle)
    said = run(*shell, "-c", POST_OVER_HTTPS)
    (root / bundle).unlink()
    assert "ok  HTTP 200" in said


def assert_main_job_with(folder, python, *wanted):
    run(python, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *wanted, *VIEWER)
    path = f"{folder}/venv/bin:{os.environ['PATH']}"
    assert_main_job("sh", cwd=folder, env={**os.environ, "PATH": path})


@pytest.mark.parametrize("release", ["3.11", "3.12", "3.14"])
def test_the_main_job_runs_on_later_pythons(tmp_path, release):
    assert_main_job_with(tmp_path, CONDA / f"python{release}/bin/python", *FROM_DIST)


BESIDE_FRAMEWORKS = """
import os, sys
for name in sys.argv[1].split():
    __import__(name)
import jax, summaryd, tensorflow, torch
assert summaryd.__file__.startswith(os.getcwd())
writer = summaryd.SummaryWriter("run")
for name, framework in {"jax": jax.numpy, "tensorflow": tensorflow, "torch": torch}.items():
    writer.add_histogram(name, framework.ones(3) / 0, 0)
try:
    writer.add_scalar("loss", "no number", 0)
except TypeError:
    print("raised")
if (child := os.fork()) == 0:
    writer.add_scalar("child", float("nan"), 0)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0 and writer.flush(60)
"""


@pytest.mark.parametrize(
    "order",
    ["summaryd torch tensorflow jax", "tensorflow summaryd jax torch", "jax torch tensorflow"],
)
def test_the_wheel_works_beside_the_frameworks_and_across_a_fork(tmp_path, order):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, *FROM_DIST)
    here = {"cwd": tmp_path, "env": {**os.environ, "SUMMARYD_SPOOL": str(tmp_path / "spool")}}
    assert run(sys.executable, "-c", BESIDE_FRAMEWORKS, order, **here) == "raised\n"
    found = run("summaryd/_bin/summaryd", "alerts", "--json", "--logdir", "run", **here)
    assert all(f'"{name}"' in found for name in ("jax", "tensorflow", "torch", "child"))


def test_pip_installs_the_last_commit(tmp_path):
    assert_main_job_with(tmp_path, sys.executable, f"git+file://{REPO}")
