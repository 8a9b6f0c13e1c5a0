"""docs/walkthrough.md, from the alert to the fix."""

import re
import sys

from support.sandbox import REPO, Child

PAGE = (REPO / "docs/walkthrough.md").read_text()
_, REPRODUCE, FIX = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
BUG = "return (x * mask).sum(1) / mask.sum(1)"


def test_the_alert_names_the_line_and_the_evidence_reproduces_it(box):
    script = box.path / "resume_compiled.py"
    script.write_text((REPO / "examples/resume_compiled.py").read_text())
    Child(box, [sys.executable, script]).finish()
    job = Child(box, [sys.executable, script]).finish()
    (alert,) = box.alerts()
    shown = re.search(r"summaryd: ALERT.*", PAGE)[0].rpartition(" --logdir")[0]
    assert shown.replace("6b1f0a5e30dd", alert["id"]) in job.stderr
    assert BUG in box.cli("explain", alert["id"]).stdout

    def reproduce():
        return Child(box, [sys.executable, "-c", REPRODUCE]).finish().stdout

    assert reproduce() == "tensor([5])\n"
    script.write_text(script.read_text().replace(BUG, FIX.strip()))
    assert reproduce().startswith("tensor([]")
