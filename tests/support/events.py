"""Reads event files with TensorBoard's own messages, and verifies every checksum."""

import io
import struct
import time
from pathlib import Path

import crc32c
import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event

from support.waiting import wait_for


def _masked_crc(data):
    crc = crc32c.crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def event_files(folder):
    return sorted(Path(folder).glob("*tfevents*"))


def events(folder):
    """The events of a folder's files, in order. A torn tail ends its file; corruption fails."""
    for path in event_files(folder):
        data = path.read_bytes()
        offset = 0
        while offset + 12 <= len(data):
            length, length_crc = struct.unpack_from("<QI", data, offset)
            assert length_crc == _masked_crc(data[offset : offset + 8]), f"{path} at {offset}"
            end = offset + 12 + length
            if end + 4 > len(data):
                break
            payload = data[offset + 12 : end]
            assert struct.unpack_from("<I", data, end)[0] == _masked_crc(payload)
            yield Event.FromString(payload)
            offset = end + 4


def values(folder, tag):
    return [
        (event.step, value)
        for event in events(folder)
        for value in event.summary.value
        if value.tag == tag
    ]


def scalars(folder, tag="loss"):
    return [(step, value.simple_value) for step, value in values(folder, tag)]


def steps(folder, tag="loss"):
    return [step for step, _ in values(folder, tag)]


def steps_up_to(last, folder):
    """Waits for that step. An alert is no sign of it, since findings travel ahead of data."""
    wait_for(lambda: last in steps(folder), what=f"step {last} in {folder}")
    return steps(folder)


def pixels(image):
    decoded = np.asarray(Image.open(io.BytesIO(image.encoded_image_string)))
    assert decoded.shape == (image.height, image.width, image.colorspace)
    return decoded


def alert_texts(folder):
    return [
        value.tensor.string_val[0].decode()
        for event in events(folder)
        for value in event.summary.value
        if value.tag.startswith("summaryd/alerts/")
    ]


def _fields(message):
    if isinstance(message, bytes):
        message = Empty.FromString(message)
    return {field.field_number: field.data for field in UnknownFieldSet(message)}


def gaps(folder):
    """The (cause, number of records) of each gap record."""
    causes = {1: "full", 2: "damaged", 3: "refused"}
    found = []
    for event in events(folder):
        record = _fields(_fields(event).get(1003, b""))
        if 11 in record:
            gap = _fields(record[11])
            found.append((causes[gap[2]], record[4] - gap.get(1, record[4]) + 1))
    return found


def frame(payload):
    length = struct.pack("<Q", len(payload))
    crcs = (struct.pack("<I", _masked_crc(part)) for part in (length, payload))
    return length + next(crcs) + payload + next(crcs)


def scalar_frames(values, first_step=0, tag="loss", age=0):
    """As another writer would append them, `age` seconds ago."""
    frames = []
    for step, value in enumerate(values, first_step):
        event = Event(wall_time=time.time() - age, step=step)
        event.summary.value.add(tag=tag, simple_value=value)
        frames.append(frame(event.SerializeToString()))
    return b"".join(frames)


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
