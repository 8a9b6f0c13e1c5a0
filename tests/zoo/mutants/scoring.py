"""Judges what a watch and PyTorch's anomaly mode said of a mutant."""

import re

RIGHT = "right"
FALSE_ANSWERS = ("wrong line", "wrong rank", "false bad data")
VERDICTS = (RIGHT, "no answer", "wrong op", "wrong step", *FALSE_ANSWERS, "no alert")


def of_watch(mutant, step, incidents):
    """The first critical incident must be right, and no other may blame anything else."""
    if any("The data is bad" in " ".join(one["explained"].split()) for one in incidents):
        return "false bad data"
    alerts = [one for one in incidents if one["severity"] != "info" and one["first"]]
    alerts.sort(key=lambda one: (one["severity"] != "critical", one["opened_at"], one["step"]))
    if not alerts:
        return "no answer" if any(one["reason"] == "failed" for one in incidents) else "no alert"
    verdicts = [_of_incident(mutant, step, one) for one in alerts]
    return next((one for one in verdicts if one in FALSE_ANSWERS), verdicts[0])


def _of_incident(mutant, step, incident):
    first = incident["first"]
    if not first.get("op"):
        return "no answer"
    if first["rank"] != mutant.rank:
        return "wrong rank"
    has_op = first["op"] == mutant.op
    line = first.get("source")
    if stack := first.get("stack"):
        while len(stack) > 1 and not _is_planted(mutant, stack[-1]) and _passes_on(stack[-1]):
            stack = stack[:-1]
        line = stack[-1] if mutant.is_in_library else line
    elif mutant.is_in_library and has_op and not _is_planted(mutant, line or ""):
        return "no answer"  # It names only the user's line, which calls the library.
    if not line:
        return "no answer"
    if not _is_planted(mutant, line):
        return "wrong line"
    if not has_op:
        return "wrong op"
    return RIGHT if incident["step"] == step else "wrong step"


def _is_planted(mutant, frame):
    return re.search(rf"(^|/){re.escape(mutant.file)}:{mutant.line}\b", frame)


def _passes_on(frame):
    """Whether the frame only carries the op of its caller, as those of a tensor's subclass do."""
    return "-packages/torch/" in frame or frame.endswith(" in __torch_function__")


def of_anomaly_mode(step, run, last_step):
    """It is right if any frame of its error or its forward traceback is the planted line."""
    if not run["has_crashed"]:
        return "no alert"
    if not run["shows_line"]:
        return "wrong line" if run["is_anomaly"] else "no answer"
    return RIGHT if last_step == step else "wrong step"
