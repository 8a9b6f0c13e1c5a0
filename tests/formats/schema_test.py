"""proto/schema.lock lists all that the schema has ever promised. Lines are only added to it."""

import shutil
import subprocess

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from tensorboard.compat.proto import event_pb2

from support.sandbox import REPO

PROTO = REPO / "proto"


def compile_schema(folder, scratch):
    sources = [str(path.relative_to(folder)) for path in folder.rglob("*.proto")]
    subprocess.run(
        ["protoc", f"--descriptor_set_out={scratch / 'set'}", *sources], cwd=folder, check=True
    )
    return FileDescriptorSet.FromString((scratch / "set").read_bytes()).file


def type_of(field):
    return field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type)[5:].lower()


def promises_in(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            line = f"{name}.{field.name} = {field.number} {type_of(field)}"
            if field.label == field.LABEL_REPEATED:
                line += " repeated"
            if field.HasField("oneof_index"):
                line += f" in {message.oneof_decl[field.oneof_index].name}"
            yield line
        yield from promises_in(name, message.nested_type, message.enum_type)


def promises(files):
    found = set()
    for file in files:
        found.update(promises_in(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
                gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
                found.add(f"rpc {file.package}.{service.name}.{rpc.name}({takes}) {gives}")
    return found


def locked():
    lines = (PROTO / "schema.lock").read_text().splitlines()
    return {line for line in lines if not line.startswith("#")}


def test_the_schema_keeps_every_promise(tmp_path):
    broken = locked() - promises(compile_schema(PROTO, tmp_path))
    assert not broken, "a breaking change to proto/:\n" + "\n".join(sorted(broken))


def test_the_lock_lists_every_promise(tmp_path):
    new = promises(compile_schema(PROTO, tmp_path)) - locked()
    assert not new, "add to proto/schema.lock:\n" + "\n".join(sorted(new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bool sync = 5;", "bool sync = 6;"),
        ("bool sync = 5;", "uint64 sync = 5;"),
        ("bool sync = 5;", "bool durable = 5;"),
        ("bool sync = 5;", "repeated bool sync = 5;"),
        ("bool sync = 5;", ""),
        ("LANE_URGENT = 1;", "LANE_URGENT = 2;"),
        ("Write(WriteRequest)", "Write(stream WriteRequest)"),
    ],
)
def test_a_breaking_change_is_noticed(tmp_path, old, new):
    changed = shutil.copytree(PROTO, tmp_path / "proto")
    ingest = changed / "summaryd/v1/ingest.proto"
    ingest.write_text(ingest.read_text().replace(old, new))
    assert len(locked() - promises(compile_schema(changed, tmp_path))) == 1


def test_our_events_are_a_subset_of_tensorboards(tmp_path):
    (file,) = (file for file in compile_schema(PROTO, tmp_path) if file.package == "summaryd.tb")

    def find(name):
        found = None
        for part in name.split(".")[2:]:
            (found,) = (
                m for m in (found.nested_type if found else file.message_type) if m.name == part
            )
        return found

    def compare(ours, theirs):
        for field in ours.field:
            if field.number >= 1000:
                assert field.number not in theirs.fields_by_number
                continue
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (twin.number, twin.type)
            if twin.message_type:
                compare(find(type_of(field)), twin.message_type)

    compare(find("summaryd.tb.Event"), event_pb2.Event.DESCRIPTOR)
