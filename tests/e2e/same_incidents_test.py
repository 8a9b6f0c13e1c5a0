"""The Writer, the Write RPC and `attach` make the same incidents of the same values."""

import signal
import struct
import time

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from support import events
from support.rpc import Client
from support.waiting import wait_for

NAN, INF = float("nan"), float("inf")

# Each tag's values, one a step; a list is a tensor. Then each incident's first tag, its step, its
# severity, its state once the job has ended, and the tags that followed.
CASES = {
    "nan": ({"loss": [1, 2, NAN, NAN]}, [("loss", 2, "critical", "ended", [])]),
    "inf_later": ({"loss": [1, 2, INF, INF]}, [("loss", 2, "critical", "ended", [])]),
    "inf_from_start": ({"best": [INF] * 4}, [("best", 0, "warning", "ended", [])]),
    "recovers": ({"loss": [1, NAN, *[1] * 10]}, [("loss", 1, "critical", "resolved", [])]),
    "recovers_too_late": ({"loss": [1, NAN, *[1] * 9]}, [("loss", 1, "critical", "ended", [])]),
    "spreads": (
        {"loss": [1, NAN, NAN, NAN], "acc": [1, 1, NAN, NAN]},
        [("loss", 1, "critical", "ended", ["acc"])],
    ),
    "two_causes": (
        {"precision": [NAN] * 4, "loss": [1, 1, 1, NAN]},
        [("precision", 0, "critical", "ended", []), ("loss", 3, "critical", "ended", [])],
    ),
    "tensor": ({"t": [[1, 2], [3, 4], [NAN, 5], [1, 1]]}, [("t", 2, "critical", "ended", [])]),
    "one_element": ({"t": [[INF]] * 4}, [("t", 0, "critical", "ended", [])]),
    "healthy": ({"loss": [1, 2, 3, 4]}, []),
}


def points(series):
    """Each (tag, step, value) in logging order."""
    steps = range(len(next(iter(series.values()))))
    return [(tag, step, values[step]) for step in steps for tag, values in series.items()]


def floats(values):
    return struct.pack(f"<{len(values)}f", *values)


def by_writer(box):
    box.serve()
    box.run(f"""
        import numpy
        for run, points in { ({run: points(case[0]) for run, case in CASES.items()}) }.items():
            with summaryd.SummaryWriter(run) as w:
                for tag, step, value in points:
                    if isinstance(value, list):
                        w.add_tensor(tag, numpy.array(value, "float32"), step)
                    else:
                        w.add_scalar(tag, value, step)
    """)


def record(tag, step, value):
    if not isinstance(value, list):
        return {"tag": tag, "step": step, "scalar": value}
    tensor = {"plugin": "tensor", "dtype": 1, "shape": [len(value)], "data": floats(value)}
    return {"tag": tag, "step": step, "tensor": tensor}


def by_write(box, restart=None, stream_id=7):
    daemon = box.serve()
    for half in (range(2), range(2, 100)):
        client = Client(box.address)
        for run, (series, _) in CASES.items():
            records = [record(*point) for point in points(series) if point[1] in half]
            client.write(run, records + [{"exit": {}}] * (half.start > 0), stream_id=stream_id)
        client.channel.close()
        if restart and half.start == 0:
            daemon.signal(restart)
            daemon.finish(expect=None)
            box.serve()


def by_attach(box):
    for run, (series, _) in CASES.items():
        for tag, step, value in points(series):
            event = Event(wall_time=time.time(), step=step)
            added = event.summary.value.add(tag=tag)
            if isinstance(value, list):
                added.metadata.plugin_data.plugin_name = "tensor"
                added.tensor.dtype, added.tensor.tensor_content = 1, floats(value)
                added.tensor.tensor_shape.dim.add(size=len(value))
            else:
                added.simple_value = value
            path = box.path / "source" / run / "events.out.tfevents.1"
            events.append(path, events.frame(event.SerializeToString()))
    box.attach("source", "--logdir", box.logdir, "--alive-for", "1s")
    wait_for(lambda: not box.alerts(box.logdir, "--state", "firing"))


PATHS = {
    "writer": by_writer,
    "write": by_write,
    "write across a restart": lambda box: by_write(box, signal.SIGTERM),
    "write with no id across a kill": lambda box: by_write(box, signal.SIGKILL, stream_id=0),
    "attach": by_attach,
}


@pytest.mark.parametrize("path", PATHS)
def test_the_same_values_give_the_same_incidents(box, path):
    PATHS[path](box)
    found = {run: [] for run in CASES}
    for alert in box.alerts(box.logdir):
        followed = [tensor["name"] for tensor in alert["followed"]]
        first = alert["first"]["name"]
        found[alert["run"]].append(
            (first, alert["step"], alert["severity"], alert["state"], followed)
        )
        if alert["run"] == "nan":
            assert [sample["value"] for sample in alert["last_values"]] == [1, 2]
    assert found == {run: expected for run, (_, expected) in CASES.items()}
