"""How an alert reads on stderr and in a daemon's log, on a terminal and off one."""

import os
import re
import sys

import pytest

from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for

COLUMNS = 50
# Runs a command with a terminal as its stderr, and copies what shows there to the real stderr.
ON_A_TERMINAL = f"""
import fcntl, os, struct, sys, termios, tty
screen, terminal = os.openpty()
tty.setraw(terminal)
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, {COLUMNS}, 0, 0))
if os.fork():
    os.dup2(terminal, 2)
    os.execv(sys.argv[1], sys.argv[1:])
os.close(terminal)
os.close(1)
try:
    while text := os.read(screen, 4096):
        os.write(2, text)
except OSError:
    pass
"""
LAUNCHER = (sys.executable, "-c", ON_A_TERMINAL)
BAD_WEIGHTS = "summaryd.SummaryWriter('my run').add_histogram('größe', [nan, nan, inf, 1], 7)"
TITLE = (
    'ALERT (critical): NaN and +Inf in run "my run" at step 7: "größe" has 2 NaN and 1 +Inf of 4'
)


def shown_by(child):
    return wait_for(lambda: re.search(r".*ALERT(.|\n)*explain.*\n", child.stderr))[0]


def assert_command_works(box, command):
    env = {"PATH": f"{os.path.dirname(SUMMARYD)}:{box.env['PATH']}"}
    assert "at step 7" in Child(box, ["sh", "-c", command], env).finish().stdout


def test_off_a_terminal_an_alert_is_one_plain_line(box):
    (line,) = box.run(BAD_WEIGHTS).stderr.splitlines()
    title, command = line.split(". More: ")
    assert title == f"summaryd: {TITLE}"
    assert_command_works(box, command)


@pytest.mark.parametrize("place", ["trainer", "daemon"])
@pytest.mark.parametrize("no_colour", ["", "1"])
def test_on_a_terminal_it_wraps_at_words_and_its_command_stays_whole(box, place, no_colour):
    box.env |= {"TERM": "xterm", "NO_COLOR": no_colour}
    if place == "daemon":
        box.use_daemon()
        serve = [SUMMARYD, "serve", "--logdir", "logs", "--listen", box.address]
        child = Child(box, [*LAUNCHER, *serve])
        child.read_line()
        box.run(BAD_WEIGHTS)
    else:
        child = box.run(BAD_WEIGHTS, launcher=LAUNCHER)
    shown = shown_by(child)
    assert ("\x1b[1;31mALERT (critical)\x1b[0m" in shown) == ("\x1b" in shown) == (not no_colour)
    *lines, more = re.sub("\x1b.*?m", "", shown).splitlines()
    assert len(lines) > 1 and max(map(len, lines)) <= COLUMNS
    assert " ".join(line.strip() for line in lines).endswith(TITLE)
    assert_command_works(box, more.removeprefix("  More: "))


def test_the_command_survives_a_long_message(box):
    code = """
        w = summaryd.SummaryWriter("r" * 250)
        w.add_scalar("loss", 1, 7)
        sys.stderr = open(os.devnull, "w")
        raise type("E" * 200, (Exception,), {})("long " * 1000)
    """
    (line,) = box.run(code, expect=1).stderr.splitlines()
    command = line.rpartition(". More: ")[2]
    assert "after step 7" in box.cli(*command.split()[1:]).stdout
