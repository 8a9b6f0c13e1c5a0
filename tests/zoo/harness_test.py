"""The harness sees each kind of difference, in programs that misbehave under `summaryd run`."""

import subprocess
import sys
import textwrap

import pytest

from zoo import catalog, comparing, main, running

PRELUDE = """
import _marks, os, sys, warnings
watched = "_SUMMARYD_WATCH" in os.environ
"""
ENDING = """
_marks.result("answer", 42)
_marks.phase("end")
"""
IDLE = (catalog.NOTHING_TO_WATCH, catalog.NO_OP_TO_CHECK)


@pytest.fixture
def plant(tmp_path):
    def write(code, true_notices=IDLE):
        program = catalog.Program("planted", true_notices=true_notices, folder=tmp_path)
        program.path.write_text(PRELUDE + textwrap.dedent(code) + ENDING)
        return program

    return write


def differences(program, mode="watch"):
    ((_, alone, other),) = running.run_pairs(program, [mode])
    return comparing.differences(program, mode, alone, other)


def kinds(program, mode="watch"):
    return {difference.kind for difference in differences(program, mode)}


@pytest.mark.parametrize("mode", running.MODES)
def test_a_program_that_behaves_the_same_agrees(plant, mode):
    code = """
        warnings.warn(f"in {os.getcwd()}")
        file, pipe = open("data", "w"), os.pipe()
    """
    assert differences(plant(code), mode) == []


PLANTED = {
    "a failure": ("status", "assert not watched"),
    "a signal": ("status", "watched and os.kill(os.getpid(), 9)"),
    "the last bit of a float": ("results", "_marks.result('x', [1 + watched * 2**-52])"),
    "the sign of a zero": (
        "results",
        "import numpy; _marks.result('x', {'w': numpy.array([-0.0 if watched else 0.0])})",
    ),
    "a missing result": ("results", "watched or _marks.result('x', 1)"),
    "a missing phase": ("results", "watched or _marks.phase('first')"),
    "a lost warning": ("warnings", "watched or warnings.warn('w')"),
    "a repeated warning": (
        "warnings",
        "warnings.simplefilter('always')\nfor _ in range(1 + watched): warnings.warn('w')",
    ),
    "a warning's text": ("warnings", "warnings.warn(str(watched))"),
    "a warning's category": (
        "warnings",
        "warnings.warn('w', FutureWarning if watched else UserWarning)",
    ),
    "a warning's file": (
        "warnings",
        "warnings.warn_explicit('w', UserWarning, f'{watched}.py', 1)",
    ),
    "a warning's line": ("warnings", "warnings.warn_explicit('w', UserWarning, 'a', 1 + watched)"),
    "an error in a thread": (
        "warnings",
        "import threading; threading.Thread(target=lambda: 1 / (not watched)).start()",
    ),
    "leaked descriptors": ("descriptors", "pipes = [os.pipe() for _ in range(3 * watched)]"),
    "a closed descriptor": ("descriptors", "file = open('data', 'w'); watched and file.close()"),
    "a peak over the budget": ("memory", "b'x' * (watched * 600 * 2**20)"),
    "an incident": (
        "incidents",
        "import summaryd\nwith summaryd.SummaryWriter('run') as writer:\n"
        "    writer.add_scalar('loss', float('nan' if watched else 0), 0)",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_it_sees(plant, name):
    kind, code = PLANTED[name]
    assert kinds(plant(code)) == {kind}


def test_it_sees_a_notice_that_is_not_listed_as_true(plant):
    assert kinds(plant("", true_notices=())) == {"notices"}


def test_a_peak_within_the_budget_is_measured_and_allowed(plant):
    outcome = main.check(plant("b'x' * (watched * 100 * 2**20)"), ["watch"])["watch"]
    assert outcome.verdict == "ok"
    assert outcome.growth_mib == pytest.approx(100, abs=20)


def test_ops_may_report_an_op_but_nothing_else(plant):
    assert kinds(plant(PLANTED["an incident"][1]), "ops") == {"incidents"}


def test_it_sees_torch_storages_and_bits(plant):
    code = """
        import torch
        weight = torch.ones(3, requires_grad=True)
        weight.sum().backward()
        if watched:
            weight.grad  # This makes a Python object, and no storage.
        view = weight.detach()[:1] if watched else None
        _marks.phase("the same storages")
        kept = torch.zeros(1000)[:1].clone() if not watched else torch.zeros(1000)[:1]
        _marks.phase("a view that keeps more")
        del kept
        _marks.result("bits", torch.tensor([-0.0 if watched else 0.0], dtype=torch.bfloat16))
        assert weight.untyped_storage().resizable()
    """
    bits, more, fewer = differences(plant(code))
    assert bits.kind == "results"
    assert str(more).startswith("tensors: after 'a view that keeps more', 1 more alive, of 4,000")
    assert str(fewer).startswith("tensors: after 'a view that keeps more', 1 fewer alive, of 4 ")


def test_it_sees_jax_arrays(plant):
    code = """
        import jax, numpy
        kept = [jax.device_put(numpy.ones(5, "f")) for _ in range(1 + watched)]
    """
    (found,) = differences(plant(code))
    assert (
        str(found) == "tensors: after 'end', 1 more alive, of 20 bytes: 1 x JAX array float32 [5]"
    )


def test_looking_imports_no_framework(plant):
    code = """
        _marks.phase("first")
        assert not {"jax", "numpy", "tensorflow", "torch"} & sys.modules.keys()
    """
    assert running.run(plant(code).path).status == 0


def test_a_program_that_fails_alone_is_at_fault(plant):
    assert kinds(plant("sys.exit(3)")) == {"program"}


def test_a_program_with_no_seed_disagrees_with_itself(plant):
    assert kinds(plant("_marks.result('x', os.urandom(16).hex())"), "again") == {"results"}


def test_a_compiled_program_is_compared_with_its_eager_run_under_ops(plant, tmp_path):
    plant("_marks.result('eager', os.environ.get('TORCHDYNAMO_DISABLE'))")
    program = catalog.Program("planted", is_compiled=True, folder=tmp_path)
    (_, compiled, _), (_, eager, _) = running.run_pairs(program, ["watch", "ops"])
    assert eager.results[0][1].startswith("'1'")
    assert compiled.results != eager.results


@pytest.mark.parametrize(
    ("code", "status", "cell"), [("", 0, "ok"), ("assert not watched", 1, "status")]
)
def test_the_table_and_the_exit_status_tell_of_a_difference(
    plant, monkeypatch, capsys, code, status, cell
):
    monkeypatch.setattr(catalog, "PROGRAMS", {"planted": plant(code)})
    monkeypatch.setattr(sys, "argv", ["zoo", "--mode", "watch"])
    assert main.main() == status
    assert capsys.readouterr().out.splitlines()[1].split()[3] == cell


def test_an_unknown_name_is_refused():
    done = subprocess.run([sys.executable, main.__file__, "gnu"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "no program is named gnu" in done.stderr
