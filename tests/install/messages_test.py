"""What somebody who is installing or finding their way is told."""

import re
import subprocess
import sys

import pytest

import summaryd
from support.sandbox import REPO, UNSHARE, Child


def hiding(box, path, *argv):
    """Runs a command that finds an empty folder at `path`, or an empty file."""
    mount = (
        f"if [ -d {path} ]; then mount -t tmpfs none {path}; else mount --bind /dev/null {path}; fi"
    )
    return Child(box, [*UNSHARE, "--mount", "sh", "-ec", f'{mount}; exec "$@"', "-", *argv]).finish(
        1
    )


def test_a_missing_library_is_named_with_its_command_when_building(box):
    child = hiding(box, "/usr/include/hwy", "cmake", "-S", REPO, "-B", "build", "-G", "Ninja")
    assert "sudo apt-get install libhwy-dev\n" in child.stderr


def test_a_missing_library_is_named_when_running(box):
    linked = subprocess.check_output(["ldd", summaryd._native.__file__], text=True)
    child = hiding(
        box, re.search(r"=> (\S*libisal\S*)", linked)[1], sys.executable, "-c", "import summaryd"
    )
    assert re.search("ImportError: .*libisal", child.stderr)


def commands(box, *path):
    text = box.cli(*path, "--help").stdout
    yield path, text
    listed = text.partition("Subcommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        yield from commands(box, *path, name)


def test_every_command_has_help_with_an_example_and_each_flag_is_in_the_manual(box):
    manual = (REPO / "docs/commands.md").read_text()
    found = dict(commands(box))
    assert len(found) > 12
    for path, text in found.items():
        assert f"Example:\n  summaryd {' '.join(path)}" in text
        for flag in set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.MULTILINE)):
            assert flag in manual, (path, flag)
    assert box.cli("--version").stdout == f"summaryd {summaryd.__version__}\n"


@pytest.mark.parametrize("name", ["keras", "jax", "tensorflow", "torch", "numpy"])
def test_importing_summaryd_imports_no_framework(box, name):
    box.run(f"assert {name!r} not in sys.modules")
