"""Runs train_digits.py through `summaryd serve --tensorboard`. This is `./dev demo`."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

SUMMARYD = Path(sys.executable).with_name("summaryd")
TRAINER = Path(__file__).with_name("train_digits.py")


def read_announcement(daemon: "subprocess.Popen[str]", marker: str) -> str:
    """The word that follows `marker` in the daemon's next line."""
    line = daemon.stdout.readline() if daemon.stdout else ""
    if marker not in line:
        sys.exit("the daemon did not start")
    print(line, end="", flush=True)
    return line.split(marker)[1].split()[0].rstrip(",")


def wait_for_alert_in_tensorboard(url: str, run: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with opener.open(url + "data/plugin/text/tags") as response:
            if any(tag.startswith("summaryd/") for tag in json.load(response).get(run, [])):
                return
        time.sleep(0.5)
    sys.exit("TensorBoard does not show the run's alert")


def main() -> None:
    logdir = time.strftime("runs/demo-%Y%m%d-%H%M%S")
    serve = [str(SUMMARYD), "serve", "--logdir", logdir, "--listen", "127.0.0.1:0", "--tensorboard"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            address = read_announcement(daemon, "listening on ")
            environment = {**os.environ, "SUMMARYD_ADDRESS": address, "SUMMARYD_RUN": "digits"}
            subprocess.run([sys.executable, TRAINER], env=environment, check=True)

            listed = subprocess.check_output([SUMMARYD, "alerts", "--logdir", logdir, "--json"])
            explain = ["explain", json.loads(listed)[0]["id"], "--logdir", logdir]
            print("\n$ summaryd", *explain, flush=True)
            subprocess.run([SUMMARYD, *explain], check=True)
            print()
            url = read_announcement(daemon, "TensorBoard is at ")
            wait_for_alert_in_tensorboard(url, "digits")
            print("TensorBoard shows the run, and has the alert in its Text tab.", flush=True)
            if sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty():
                input("Press Enter to stop. ")
        except (KeyboardInterrupt, EOFError):
            print()
        finally:
            daemon.terminate()
    print(f"To look again: {SUMMARYD} tensorboard {logdir}")


if __name__ == "__main__":
    main()
