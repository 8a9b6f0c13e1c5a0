"""Draws a program's mutants, and finds what each does with no watch. No run here has summaryd."""

import ast
import collections
import dataclasses
import hashlib
import importlib.metadata
import json
import random
import re
import sys
from pathlib import Path

_STEPS_TO_DAMAGE = 3  # A fault that has done no damage within so many more steps is given up.
_RUN_IN_PROGRAMS = ("fault", "rewriting", "roles", "server", "updates")


@dataclasses.dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    kind: str  # "forward" or "backward"
    update: int  # The fault is on once so many updates have ended.
    rank: int

    @property
    def op(self):
        return {"forward": "div", "backward": "sqrt"}[self.kind]

    @property
    def is_in_library(self):
        return not self.file.startswith("programs/")


class Mutants:
    """The results of runs with no watch are kept in `folder`, for as long as they hold."""

    def __init__(self, program, seed, server, folder):
        self._program, self._server = program, server
        self._file = folder / f"{program.name}-{_digest(program)}.json"
        self._runs = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.modules = []
        listed = self._cached("files", lambda: self._healthy("list_files"))
        self.modules = list(dict.fromkeys(listed.get("module", [])))
        files = [f"programs/{program.path.name}", *dict.fromkeys(listed.get("file", []))]
        surveyed = self._cached("survey", lambda: self._healthy("survey", files=files))
        self._steps = surveyed["step"][: program.planted_updates]
        self.drawn = self._draw(surveyed["site"], random.Random(f"{seed} {program.name}"))

    def true_step(self, mutant):
        """Returns the step in which the mutant first does damage, or crashes on its value, and the
        last update that a later run needs. Returns None if it does neither.
        """
        alone = self._trial(mutant, "alone", self._end_of_step(mutant.update, _STEPS_TO_DAMAGE))
        update = alone["damage"]
        if update is None and alone["has_crashed"]:
            # The planted ops may break a program by themselves, as by replacing a parameter.
            is_by_value = not self._trial(mutant, "harmless", alone["updates"])["has_crashed"]
            update = alone["updates"] if is_by_value else None
        is_kept = update is not None and mutant.update <= update < len(self._steps)
        return (self._steps[update], self._end_of_step(update, 1)) if is_kept else None

    def under_anomaly_mode(self, mutant, last_update):
        """Returns what the run told, and the step in which it ended."""
        run = self._trial(mutant, "anomaly", last_update)
        return run, self._steps[min(run["updates"], len(self._steps) - 1)]

    def _draw(self, sites, generator):
        """Each line gives one mutant of each kind, at one of the steps in which that line runs."""
        updates = collections.defaultdict(list)
        for file, line, kind, update in sites:
            if update < len(self._steps) and (update == 0 or self._steps[update] > 0):
                updates[file, line, kind].append(update)
        drawn = []
        for site, choices in sorted(updates.items()):
            if self._program.ranks > 1:  # No process has a rank yet when the program starts.
                choices = [update for update in choices if update]
            if any(choices):  # A line that runs only before the first update builds the model.
                rank = generator.randrange(self._program.ranks)
                drawn.append(Mutant(*site, generator.choice(choices), rank))
        generator.shuffle(drawn)
        return drawn

    def _end_of_step(self, update, later):
        """The last update of the step that comes so many steps later, in the same model."""
        for index in range(update + 1, len(self._steps)):
            later -= self._steps[index] != self._steps[index - 1]
            if later < 0 or self._steps[index] < self._steps[index - 1]:
                return index - 1
        return len(self._steps) - 1

    def _healthy(self, role, **arguments):
        run = self._server.run(self._program, self.modules, role, **arguments)
        assert run.status == 0, f"{self._program.name} fails with no fault:\n{run.stderr}"
        return run.told

    def _trial(self, mutant, mode, last_update):
        def run_it():
            options = {"mutant": vars(mutant), "last_update": last_update, "mode": mode}
            run = self._server.run(self._program, self.modules, "plant", **options)
            assert run.status >= 0, f"{mutant} of {self._program.name} was killed:\n{run.stderr}"
            assert run.updates >= mutant.update, f"{mutant} ended it early:\n{run.stderr}"
            shown = re.findall(r'File "(.*)", line (\d+)', run.stderr)
            return {
                "damage": min(run.told["damage"], default=None),
                "updates": run.updates,
                "has_crashed": run.status != 0,
                "is_anomaly": "returned nan values" in run.stderr,
                "shows_line": any(
                    path.endswith(f"/{mutant.file}") and int(line) == mutant.line
                    for path, line in shown
                ),
            }

        return self._cached(f"{mode} {last_update} {mutant}", run_it)

    def _cached(self, key, make):
        if key not in self._runs:
            self._runs[key] = make()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            draft = self._file.with_suffix(".draft")
            draft.write_text(json.dumps(self._runs))
            draft.replace(self._file)
        return self._runs[key]


def _digest(program):
    sources = [Path(__file__).with_name(f"{name}.py") for name in _RUN_IN_PROGRAMS]
    sources += sorted(program.folder.glob("_*.py"))
    parts = [sys.version, program.path.read_text()]
    parts += [ast.dump(ast.parse(path.read_bytes())) for path in sources]
    parts += map(importlib.metadata.version, ("torch", "transformers", *program.libraries))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
