"""The quick part of the zoo: most shapes of job, each in one or two modes."""

import pytest

from zoo import catalog, comparing, running

QUICK = {
    "actor_threads": ["watch"],
    "autocast_and_checkpoints": ["skip", "ops"],
    "compiled_model": ["watch"],
    "interrupted_fit": ["watch"],
    "long_evaluation": ["watch"],
    "odd_batches": ["watch"],
    "optimizer_each_round": ["skip"],
    "optimizer_per_parameter": ["skip"],
    "preview_then_validation": ["watch"],
    "replaced_parameters": ["watch"],
    "resized_storages": ["skip", "ops"],
    "sweep": ["watch"],
    "training_threads": ["skip"],
    "warning_lines": ["watch", "ops"],
}


@pytest.mark.parametrize("name", QUICK)
def test_a_healthy_program_runs_as_it_does_alone(name):
    program = catalog.PROGRAMS[name]
    found = [
        f"{mode}: {difference}"
        for mode, alone, other in running.run_pairs(program, QUICK[name])
        for difference in comparing.differences(program, mode, alone, other)
    ]
    assert not found, "\n".join(found)


def test_the_catalog_has_every_program():
    assert {path.stem for path in catalog.FOLDER.glob("[!_]*.py")} == set(catalog.PROGRAMS)


def test_no_program_mentions_summaryd():
    paths = catalog.FOLDER.glob("*.py")
    assert not [path.name for path in paths if "summaryd" in path.read_text().lower()]
