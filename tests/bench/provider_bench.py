"""The first complete chart, against TensorBoard's Rust loader."""

import time

import tensorboard_data_server
from tensorboard.data.provider import RunTagFilter
from verdicts import memory_mib, verdict

from support.provider import Provider
from support.sandbox import Child
from support.waiting import wait_for

SERIES, STEPS = 1000, 10_000


def write(box, first, end):
    box.run(f"""
        import random
        w, tags = summaryd.SummaryWriter("logs/run"), [f"layer{{i}}/loss" for i in range({SERIES})]
        for step in range({first}, {end}):
            value = random.random()
            for tag in tags:
                w.add_scalar(tag, value, step)
    """)


def start_ours(box):
    daemon = box.serve()
    del box.env["SUMMARYD_ADDRESS"]
    return daemon, box.address


def start_rust(box):
    port = box.path / "port"
    port.write_text("")
    binary = tensorboard_data_server.server_binary()
    server = Child(box, [binary, "--logdir=logs", "--port=0", f"--port-file={port}"])
    return server, f"localhost:{wait_for(port.read_text).strip()}"


def first_chart(box, start, steps):
    """From the start of the server, the seconds and its peak memory."""
    started = time.perf_counter()
    server, address = start(box)
    provider, only = Provider(address), RunTagFilter(tags=[f"layer{SERIES - 1}/loss"])

    def is_complete():
        runs = provider.call(
            "read_scalars", plugin_name="scalars", downsample=1000, run_tag_filter=only
        )
        return any(x[-1].step == steps - 1 for run in runs.values() for x in run.values())

    wait_for(is_complete, 600)
    seconds, peak = time.perf_counter() - started, memory_mib(server.process.pid, "VmHWM")
    server.kill()
    return seconds, peak


def provider(box):
    write(box, 0, STEPS)
    turns = [
        [first_chart(box, start, STEPS) for start in (start_ours, start_rust)] for _ in range(3)
    ]
    (ours, our_peak), (theirs, their_peak) = (min(column) for column in zip(*turns, strict=True))
    print(f"{SERIES * STEPS:,} scalars in {SERIES:,} series")
    print(f"  summaryd {ours:.2f} s, the Rust loader {theirs:.2f} s: {theirs / ours:.1f}x", end="")
    print(f" (goal 5x: {verdict(theirs >= 5 * ours)})")
    print(f"  peaks of {our_peak:.0f} and {their_peak:.0f} MiB: {verdict(our_peak <= their_peak)}")
    write(box, STEPS, 10 * STEPS)
    seconds, peak = first_chart(box, start_ours, 10 * STEPS)
    print(f"Ten times the points: {seconds:.1f} s and {peak:.0f} MiB")
