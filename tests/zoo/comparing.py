"""What must agree between a program's run alone and its run in a mode."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

MEMORY_BUDGET_MIB = 512 + 64  # The calls with gradients, and the default of evidence_mb.
WRITER_DESCRIPTORS = 4  # A writer holds two, and a program may have one besides that of `run`.
_SHOWN = 6


class Difference(NamedTuple):
    kind: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


def differences(program, mode, alone, other):
    if alone.status != 0 or not alone.results or not alone.phases:
        detail = f"alone, it must mark a phase and a result, and end with 0. {_ending(alone)}"
        return [Difference("program", detail)]
    if other.status != alone.status:  # Whatever else differs follows from this.
        return [Difference("status", _ending(other))]
    details = {
        "results": _results(alone, other),
        "warnings": _warnings(alone, other),
        "descriptors": _descriptors(alone, other, 0 if mode == "again" else WRITER_DESCRIPTORS),
        "tensors": _tensors(alone, other),
        "memory": _memory(alone, other),
        "incidents": _incidents(other, mode),
        "notices": _notices(other, program),
    }
    return [Difference(kind, detail) for kind, found in details.items() for detail in found]


def memory_growth_mib(alone, other):
    if alone.peak_bytes is None or other.peak_bytes is None:
        return None
    return (other.peak_bytes - alone.peak_bytes) / 2**20


def _ending(run):
    tail = "".join(f"\n  {line}" for line in run.stderr.splitlines()[-15:])
    return f"The exit status is {run.status}.{tail}"


def _results(alone, other):
    for expected, got in itertools.zip_longest(alone.results, other.results):
        if expected != got:
            yield f"{expected} alone, and {got} here"
    if list(alone.phases) != list(other.phases):
        yield f"the phases are {list(alone.phases)} alone, and {list(other.phases)} here"


def _warnings(alone, other):
    expected, got = Counter(alone.warnings), Counter(other.warnings)
    for word, texts in (("lost", expected - got), ("added", got - expected)):
        for text, count in texts.items():
            yield f"{word} {count} x {text}"


def _shared_phases(alone, other):
    return [
        (name, one, other.phases[name])
        for name, one in alone.phases.items()
        if name in other.phases
    ]


def _listed(counts):
    shown = [f"{count} x {what}" for what, count in counts.most_common(_SHOWN)]
    return ", ".join(shown + ["..."] * (len(counts) > _SHOWN))


def _descriptor_kinds(phase):
    """Leaves out the numbers of inodes and processes, and the event files of any writer."""
    targets = (one for one in phase.descriptors if "events.out.tfevents" not in one)
    return Counter(re.sub(r"\d+", "N", one) for one in targets)


def _descriptors(alone, other, allowed):
    for name, *phases in _shared_phases(alone, other):
        expected, got = map(_descriptor_kinds, phases)
        if lost := expected - got:
            yield f"after {name!r}, these are not open: {_listed(lost)}"
        if (added := got - expected).total() > allowed:
            yield f"after {name!r}, {added.total()} more are open: {_listed(added)}"


def _tensors(alone, other):
    for name, expected, got in _shared_phases(alone, other):
        for word, more, fewer in (("more", got, expected), ("fewer", expected, got)):
            if surplus := _surplus(more.tensors, fewer.tensors):
                size = sum(size for _, size, _ in surplus)
                listed = _listed(Counter(f"{kind} {shape}" for kind, _, shape in surplus))
                yield f"after {name!r}, {len(surplus)} {word} alive, of {size:,} bytes: {listed}"


def _surplus(tensors, others):
    """Returns the tensors for which `others` has none of the same kind and size.

    The shape only helps to name them, since the views of one storage have different shapes.
    """
    ours, theirs = Counter(map(tuple, tensors)), Counter(map(tuple, others))
    unmatched = Counter(one[:2] for one in (theirs - ours).elements())
    surplus = []
    for tensor in (ours - theirs).elements():
        unmatched[tensor[:2]] -= 1
        if unmatched[tensor[:2]] < 0:
            surplus.append(tensor)
    return surplus


def _memory(alone, other):
    growth = memory_growth_mib(alone, other)
    if growth is None:
        yield "the program ended without running its exit handlers, so its peak is not known"
    elif growth > MEMORY_BUDGET_MIB:
        yield f"the peak grew by {growth:.0f} MiB, and the budget is {MEMORY_BUDGET_MIB} MiB"


def _incidents(run, mode):
    for incident in run.incidents:
        names_an_op = incident["reason"] == "nonfinite" and "op" in (incident["first"] or {})
        if incident["severity"] != "info" and not (mode == "ops" and names_an_op):
            yield f"{incident['severity']}, {incident['reason']}: {incident['message']}"


def _notices(run, program):
    for text in dict.fromkeys(re.findall(r"summaryd: warning: (.*)", run.stderr)):
        if not text.startswith(program.true_notices):
            yield text
