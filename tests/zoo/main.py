"""Runs healthy programs alone and under `summaryd run`, and prints what differs.

Then it plants faults in them, and prints how often the watch names the step, the op and the line.
"""

import argparse
import dataclasses
import fnmatch
import importlib.metadata
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from zoo import catalog, comparing, running
from zoo.mutants import campaign

MODES = [*running.MODES, "mutants"]


@dataclasses.dataclass
class Outcome:
    differences: list[comparing.Difference]
    growth_mib: float | None
    time_ratio: float | None

    @property
    def verdict(self):
        return ",".join(dict.fromkeys(one.kind for one in self.differences)) or "ok"


def check(program, modes):
    """Returns the outcome of each mode."""
    outcomes = {}
    for mode, alone, other in running.run_pairs(program, modes):
        outcomes[mode] = Outcome(
            comparing.differences(program, mode, alone, other),
            comparing.memory_growth_mib(alone, other),
            other.cpu_seconds / alone.cpu_seconds
            if alone.cpu_seconds and other.cpu_seconds
            else None,
        )
    verdicts = "; ".join(f"{mode} {one.verdict}" for mode, one in outcomes.items())
    print(f"{program.name}: {verdicts}", file=sys.stderr, flush=True)
    return outcomes


def with_version(library):
    try:
        return f"{library} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{library} (missing)"


def print_table(outcomes, modes):
    def joined(values, form):
        return "/".join("-" if value is None else format(value, form) for value in values)

    watched = [mode for mode in modes if mode != "again"]
    rows = [["program", "library", *modes, "peak growth, MiB", "CPU time ratio"]]
    for program, by_mode in outcomes.items():
        rows.append(
            [
                program.name,
                ", ".join(map(with_version, program.libraries)),
                *(by_mode[mode].verdict for mode in modes),
                joined((by_mode[mode].growth_mib for mode in watched), "+.0f"),
                joined((by_mode[mode].time_ratio for mode in watched), ".2f"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_differences(outcomes):
    for program, by_mode in outcomes.items():
        for mode, outcome in by_mode.items():
            if outcome.differences:
                title = "two runs alone, so the program is at fault" if mode == "again" else mode
                print(f"\n{program.name}, {title}:")
                print(textwrap.indent("\n".join(map(str, outcome.differences)), "  "))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs, or globs of them; default all")
    parser.add_argument(
        "--mode", action="append", choices=MODES, help="may be repeated; default all"
    )
    parser.add_argument("--jobs", type=int, default=2, help="programs at a time; default 2")
    parser.add_argument("--seed", type=int, default=0, help="picks the mutants; default 0")
    parser.add_argument(
        "--count", type=int, help=f"the most mutants of a program; default {campaign.PER_PROGRAM}"
    )
    parser.add_argument("--mutant", metavar="NAME:N", help="run only this, and show its incidents")
    arguments = parser.parse_args()
    arguments.is_whole = not arguments.names and arguments.count is None
    if arguments.mutant:
        name, _, index = arguments.mutant.partition(":")
        if not index.isdecimal():
            parser.error("--mutant takes a program and a number, as in gan:3")
        arguments.names, arguments.index = [name], int(index)
    names = []
    for pattern in arguments.names or ["*"]:
        if not (matches := fnmatch.filter(catalog.PROGRAMS, pattern)):
            parser.error(f"no program is named {pattern}. There are: {' '.join(catalog.PROGRAMS)}")
        names += matches
    return [catalog.PROGRAMS[name] for name in dict.fromkeys(names)], arguments


def compare_healthy_runs(programs, modes, jobs):
    """Returns whether all agree."""
    with ThreadPoolExecutor(jobs) as pool:
        checked = pool.map(lambda program: check(program, modes), programs)
        outcomes = dict(zip(programs, checked, strict=True))
    print_table(outcomes, modes)
    print_differences(outcomes)
    agreeing = sum(
        not any(one.differences for one in by_mode.values()) for by_mode in outcomes.values()
    )
    print(f"\n{agreeing} of {len(programs)} programs agree", flush=True)
    return agreeing == len(programs)


def score_mutants(programs, arguments):
    """Returns whether the score is good enough."""
    count = arguments.count or campaign.PER_PROGRAM
    outcomes = campaign.run(programs, arguments.seed, count, arguments.jobs)
    least = campaign.LEAST_MUTANTS if arguments.is_whole else 0
    return campaign.report(outcomes, arguments.seed, least)


def main():
    programs, arguments = parse_arguments()
    print(f"testing {running.PACKAGE}", file=sys.stderr)
    hosts = [program for program in programs if program.planted_updates != 0]
    if arguments.mutant:
        return 0 if hosts and campaign.show(hosts[0], arguments.index, arguments.seed) else 1
    modes, passes = list(dict.fromkeys(arguments.mode or MODES)), []
    if healthy_modes := [mode for mode in modes if mode in running.MODES]:
        passes.append(compare_healthy_runs(programs, healthy_modes, arguments.jobs))
    if "mutants" in modes:
        passes.append(score_mutants(hosts, arguments))
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
