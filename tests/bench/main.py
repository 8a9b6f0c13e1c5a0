"""`./dev bench`: speed as a ratio to a peer in the same run, and the daemon's memory."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import alert_bench
import chart
import daemon_bench
import device_bench
import footprint_bench
import jax_bench
import keras_bench
import numpy as np
import provider_bench
import remote_bench
import tab_bench
import verdicts
import watch_bench
import writer_bench

from support.sandbox import BUILD, Sandbox

BENCHES = {
    "writer": writer_bench.writer,
    "scaling": writer_bench.scaling,
    "outages": writer_bench.outages,
    "sweep": writer_bench.sweep,
    "kernels": footprint_bench.kernels,
    "codecs": footprint_bench.codecs,
    "footprint": footprint_bench.footprint,
    "watch": watch_bench.watch,
    "run": watch_bench.run_watch,
    "device": device_bench.device,
    "jax": jax_bench.jax,
    "keras": keras_bench.keras,
    "alerts": alert_bench.alerts,
    "streams": daemon_bench.streams,
    "rate": daemon_bench.rate,
    "scalars": daemon_bench.scalars,
    "ranks": remote_bench.ranks,
    "check": remote_bench.check,
    "provider": provider_bench.provider,
    "tab": tab_bench.tab,
    "pictures": tab_bench.pictures,
}


def main():
    names = sys.argv[1:] or list(BENCHES)
    if unknown := set(names) - set(BENCHES):
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHES)}")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    cpu = models[0] if models else platform.machine()
    print(
        f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, NumPy {np.__version__}"
    )
    for name in names:
        # On a real disk, where the default spool is.
        with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
            box = Sandbox(path)
            try:
                print(f"\n## {name}")
                BENCHES[name](box)
            finally:
                box.close()
    if verdicts.FIGURES:
        chart.draw(verdicts.FIGURES, BUILD.parent / "speed.svg")
        print("\nThe chart for docs/ is build/speed.svg")


if __name__ == "__main__":
    main()
