"""Runs the mutants of several programs under the watch, and prints the score."""

import collections
import dataclasses
import itertools
import queue
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from support.sandbox import REPO
from zoo.mutants import choosing, forking, scoring

CACHE = REPO / "build" / "mutants"
PER_PROGRAM = 11
LEAST_MUTANTS = 300
LEAST_RIGHT = 0.97


@dataclasses.dataclass
class Outcome:
    name: str  # The program's name, and the mutant's place in the order of its seed.
    is_compiled: bool
    mutant: choosing.Mutant
    step: int
    run: forking.Run
    watch: str
    anomaly_mode: str

    def __str__(self):
        one = self.mutant
        rank = f" on rank {one.rank}" * bool(one.rank)
        where = f"{one.file}:{one.line}, step {self.step}{rank}"
        return f"{self.name}: {self.watch}; {one.kind} fault at {where}"


class Bench:
    """Runs one mutant at a time. Programs with the same libraries share its processes."""

    def __init__(self, seed, cache=CACHE):
        self._seed, self._cache = seed, cache
        self._alone = forking.Server(False, cache / "inductor")
        self._watched = forking.Server(True, cache / "inductor")

    def outcomes(self, program, only=None):
        """Yields those of the mutants that do damage, in the seed's order; or of mutant `only`."""
        mutants = choosing.Mutants(program, self._seed, self._alone, self._cache)
        for index, mutant in enumerate(mutants.drawn):
            if only not in (None, index) or (truth := mutants.true_step(mutant)) is None:
                continue
            step, last_update = truth
            options = {"mutant": vars(mutant), "last_update": last_update, "mode": "watched"}
            run = self._watched.run(program, mutants.modules, "plant", **options)
            yield Outcome(
                f"{program.name}:{index}",
                program.is_compiled,
                mutant,
                step,
                run,
                scoring.of_watch(mutant, step, run.incidents),
                scoring.of_anomaly_mode(step, *mutants.under_anomaly_mode(mutant, last_update)),
            )

    def close(self):
        self._alone.close()
        self._watched.close()


def run(programs, seed, count, jobs):
    """Returns the outcomes of up to `count` mutants of each program."""
    benches = queue.SimpleQueue()
    for _ in range(jobs):
        benches.put(Bench(seed))

    def run_program(program):
        bench = benches.get()
        try:
            found = list(itertools.islice(bench.outcomes(program), count))
        finally:
            benches.put(bench)
        verdicts = collections.Counter(one.watch for one in found)
        told = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items())
        print(f"{program.name}: {told or 'no mutant does damage'}", file=sys.stderr, flush=True)
        return found

    try:
        with ThreadPoolExecutor(jobs) as pool:
            futures = [pool.submit(run_program, program) for program in programs]
        return [one for future in futures for one in future.result()]
    finally:
        for _ in range(jobs):
            benches.get().close()


def show(program, index, seed):
    """Runs one mutant, and prints all that it said. Returns whether the watch was right."""
    bench = Bench(seed)
    try:
        outcome = next(bench.outcomes(program, only=index), None)
    finally:
        bench.close()
    if outcome is None:
        print(f"{program.name} has no mutant {index} that does damage, with seed {seed}")
        return False
    explained = (one["explained"] for one in outcome.run.incidents)
    print(outcome.run.stderr, *explained, outcome, sep="\n")
    return outcome.watch == scoring.RIGHT


def report(outcomes, seed, least):
    """Prints each miss and the score. Returns whether the score is good enough."""
    for one in outcomes:
        if one.watch != scoring.RIGHT:
            print(f"\n{one}\n  ./dev zoo --seed {seed} --mutant {one.name}")
            for incident in one.run.incidents:
                text = f"{incident['severity']}: {incident['message']}"
                text += "".join(re.findall(r"\n +No op is named.*", incident["explained"]))
                print(textwrap.indent(text, "  "))
    _print_score(outcomes)
    verdicts = collections.Counter(one.watch for one in outcomes)
    right, false = verdicts[scoring.RIGHT], sum(verdicts[one] for one in scoring.FALSE_ANSWERS)
    print(
        f"\n{right} of {len(outcomes)} mutants are right, and {false} got a false answer. "
        f"The goal is {LEAST_RIGHT:.0%}{f' of at least {least}' * bool(least)}, and no false answer"
    )
    return len(outcomes) >= least and right >= LEAST_RIGHT * len(outcomes) and not false


def _print_score(outcomes):
    groups = {
        "all": outcomes,
        "forward": [one for one in outcomes if one.mutant.kind == "forward"],
        "backward": [one for one in outcomes if one.mutant.kind == "backward"],
        "in a program": [one for one in outcomes if not one.mutant.is_in_library],
        "in a library": [one for one in outcomes if one.mutant.is_in_library],
        "eager": [one for one in outcomes if not one.is_compiled],
        "compiled": [one for one in outcomes if one.is_compiled],
    }
    for title, field in (("run --watch", "watch"), ("detect_anomaly", "anomaly_mode")):
        print(f"\n{title:14}  mutants  {'  '.join(scoring.VERDICTS)}  share right")
        for name, group in groups.items():
            if group:
                counts = collections.Counter(getattr(one, field) for one in group)
                cells = "  ".join(f"{counts[one]:{len(one)}}" for one in scoring.VERDICTS)
                share = counts[scoring.RIGHT] / len(group)
                print(f"{name:14}  {len(group):7}  {cells}  {share:11.1%}")
