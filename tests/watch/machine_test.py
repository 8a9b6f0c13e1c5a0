"""The step's state machine, with a backend that has no framework."""

import contextlib
import gc
import math
import random
import sys
import threading
from typing import NamedTuple

import pytest

import summaryd
from summaryd import _native
from summaryd._process import guard
from summaryd._trainers.plain import Loop
from summaryd._watch import backend
from summaryd._watch.checks import Check, Phase, Subject
from summaryd._watch.options import Options
from summaryd._watch.origins import Origin, Place
from summaryd._watch.watch import Watch, open_watches

NAN = _native.Stats(nan=1, size=1)


class Model:
    pass


class Update(NamedTuple):
    slot: int = 0


class Fake(backend.Checker, backend.Finder, backend.Snapshot, backend.Peers):
    """Notes each call in `calls`. A method that is named in `failing` raises."""

    needs_old_weights = True

    def __init__(self, writer, undoes=False, peers=None, **options):
        self.calls, self.failing, self.model = [], set(), Model()
        self.gradient, self.weight, self.undoes, self.peers = 1.0, 1.0, undoes, peers
        self.is_hooked = False
        self.watch = Watch([self.model], Options(writer=writer, **options), self._open)

    def _open(self, watch):
        self.sites, self.is_hooked = watch.sites, True
        watch.undo.callback(setattr, self, "is_hooked", False)
        return backend.Backend(self, [self], self, self)

    def _note(self, name):
        self.calls.append(name)
        if name in self.failing:
            raise KeyError(name)

    def check(self, step, name, subject, phase, value):
        check = Check(self.sites.get(name, subject), phase, "float32", (), 0, _native.next_order())
        step.add(check, _native.stats(name, value))

    def check_losses(self, step, losses):
        self._note("losses")
        self.check(step, "loss", Subject.LOSS, Phase.LOSS, losses)

    def check_gradients(self, step, update):
        self._note("gradients")
        self.check(step, "w", Subject.GRADIENT, Phase.BACKWARD, self.gradient)

    def check_state(self, step):
        self._note("state")
        self.check(step, "w", Subject.WEIGHT, Phase.UPDATE, self.weight)

    def count_histograms(self, step):
        self._note("histograms")

    def find(self, step, question):
        self._note("find")
        assert _native.is_replaying()
        return Origin(Place("layer", Phase.FORWARD, "div", ("model.py", 7)), NAN, "float32", (), 0)

    def drop(self, step, update):
        self._note("drop")

    def put_back(self, step):
        self._note("put back")
        return self.undoes

    def ask(self, own):
        self._note("ask")
        return self.peers and self.peers(own)

    def step(self, gradient=1.0, loss=1.0):
        """Returns the calls that it led to."""
        self.calls, self.gradient = [], gradient
        self.watch.before_update(Update())
        self.watch.after_update()
        self.watch.end(loss)
        return [call for call in self.calls if call not in ("histograms", "ask")]


def found(box, writer):
    assert writer.flush(30)
    return box.alerts(".", "--severity", "warning")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setattr(guard, "is_strict", False)


@pytest.mark.parametrize("mode", ["alert", "skip", "raise"])
def test_a_healthy_step_only_checks(box, writer, mode):
    fake = Fake(writer, on_nonfinite=mode)
    assert [fake.step() for _ in range(3)] == [["gradients", "losses", "state"]] * 3
    assert (fake.watch.next_step, fake.watch.skipped, found(box, writer)) == (3, 0, [])


def test_a_cause_is_searched_once_and_before_the_update(box, writer):
    fake = Fake(writer)
    fake.step()
    assert fake.step(math.nan) == ["gradients", "find", "losses", "state"]
    (incident,) = found(box, writer)
    assert (incident["step"], incident["first"]["source"]) == (1, "model.py:7")


def test_skip_drops_the_update_and_counts_it_once(writer):
    fake = Fake(writer, on_nonfinite="skip")
    assert fake.step(math.nan) == ["gradients", "find", "drop", "losses", "state", "put back"]
    assert fake.step() == ["gradients", "losses", "state"] and fake.watch.skipped == 1


@pytest.mark.parametrize("undoes", [False, True])
def test_raise_counts_no_skip_and_goes_on_with_the_next_step(box, writer, undoes):
    fake = Fake(writer, undoes, on_nonfinite="raise")
    with pytest.raises(summaryd.NonFiniteError, match=r"from div at model\.py:7"):
        fake.watch.end(math.nan) if undoes else fake.step(math.nan)
    assert "drop" not in fake.calls and "put back" in fake.calls and box.alerts()
    fake.step()
    assert (fake.watch.next_step, fake.watch.skipped) == (2, 0)


def test_a_step_that_runs_as_a_whole_is_undone_at_its_end(writer):
    fake = Fake(writer, undoes=True, on_nonfinite="skip")
    fake.watch.end(math.nan)
    assert fake.calls[:4] == ["losses", "state", "find", "put back"] and fake.watch.skipped == 1


def test_another_ranks_damage_stops_a_healthy_update(writer):
    elsewhere = lambda own: backend.Trouble(damaged=True, other_rank=3)  # noqa: E731
    assert "drop" in Fake(writer, peers=elsewhere, on_nonfinite="skip").step()
    with pytest.raises(summaryd.NonFiniteError, match="on rank 3"):
        Fake(writer, peers=elsewhere, on_nonfinite="raise").step()


def test_damage_after_the_ranks_have_agreed_is_raised_with_them_at_the_next_step(writer):
    fake = Fake(writer, peers=lambda own: own, on_nonfinite="raise")
    fake.step(loss=math.nan)
    with pytest.raises(summaryd.NonFiniteError, match="at step 0"):
        fake.step()


def test_a_rank_whose_checks_have_failed_still_answers_the_others(box, writer, lenient):
    fake = Fake(writer, peers=lambda own: own, on_nonfinite="skip")
    fake.failing = {"gradients"}
    for _ in range(3):
        fake.step()
        assert fake.calls.count("ask") == 1
    assert [one["reason"] for one in found(box, writer)] == ["unchecked"]


def test_a_part_that_fails_takes_no_other_with_it(box, writer, lenient):
    fake = Fake(writer, on_nonfinite="skip", log_every=1)
    fake.failing = {"histograms"}
    fake.step()
    assert "drop" in fake.step(math.nan) and "histograms" not in fake.calls
    lost, damage = found(box, writer)
    assert "histograms" in lost["message"] and "KeyError" in lost["message"]
    assert (lost["severity"], damage["severity"]) == ("warning", "critical")


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_watch_that_fails_to_open_leaves_no_hook(box, writer, lenient, error):
    undone = []

    def open_badly(watch):
        watch.undo.callback(undone.append, True)
        raise error

    with contextlib.suppress(KeyboardInterrupt):
        Watch([], Options(writer=writer), open_badly).end(math.nan)
    assert undone == [True]
    assert [one["reason"] for one in found(box, writer)] == ["unchecked"] * (error is KeyError)


def test_a_watch_ends_with_its_model_and_reports_what_it_had_seen(box, writer):
    fake = Fake(writer)
    fake.watch.ends_with([fake.model])
    fake.watch.check_losses(math.nan)
    fake.model = None
    gc.collect()
    assert open_watches() == [fake.watch] and Fake(writer).watch.is_open
    assert not fake.watch.is_open and not fake.is_hooked and len(found(box, writer)) == 1


ACTIONS = {
    "layer": lambda fake, x: fake.check(fake.watch.step, "l", Subject.OUTPUT, Phase.FORWARD, x),
    "loss": lambda fake, x: fake.watch.check_losses(x),
    "before": lambda fake, x: (setattr(fake, "gradient", x), fake.watch.before_update(Update())),
    "after": lambda fake, x: fake.watch.after_update(),
    "end": lambda fake, x: fake.watch.end(x),
    "flush": lambda fake, x: fake.watch.before_flush(0),
    "verdict": lambda fake, x: fake.watch.is_damaged(fake.watch.step),
}
PARTS = ["losses", "gradients", "state", "histograms", "find", "drop", "put back", "ask"]


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_hooks_threads_and_errors(box, writer, monkeypatch, seed):
    """Whatever comes, only NonFiniteError leaves the watch, and each failure is told."""
    chance = random.Random(seed)
    mode, fails = ("alert", "skip", "raise")[seed % 3], seed % 2 == 1
    monkeypatch.setattr(guard, "is_strict", not fails)
    fake = Fake(writer, undoes=chance.random() < 0.5, on_nonfinite=mode, log_every=3)
    monkeypatch.setattr(writer, "flush", lambda timeout=None: True)
    errors, ends = [], []

    def work(own):
        for turn in range(300):
            name, value = own.choice(list(ACTIONS)), math.nan if own.random() < 0.1 else 1.0
            if fails and turn > 100 and own.random() < 0.01:
                fake.failing.add(own.choice(PARTS))
            try:
                ACTIONS[name](fake, value)
                ends.extend([name] * (name == "end"))
            except summaryd.NonFiniteError:
                ends.append(name)
                errors.extend([mode] * (mode != "raise"))
            except Exception as error:
                errors.append(error)

    threads = [
        threading.Thread(target=work, args=(random.Random(chance.random()),))
        for _ in range(1 + seed % 4)
    ]
    with switching_often():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    watch, off = fake.watch, set(fake.watch.guard.off)
    assert errors == [] and not _native.is_replaying()
    if guard.EVERYTHING not in off:
        assert watch.numbers.count == len(ends)
    if not off:
        undone = fake.calls.count("put back") * fake.undoes
        assert watch.skipped == (fake.calls.count("drop") + undone) * (mode == "skip")
    if mode == "alert":
        assert not {"drop", "put back", "ask"} & set(fake.calls)
    watch.close()
    monkeypatch.undo()
    assert not fake.is_hooked and open_watches() == []
    told = [one["message"] for one in found(box, writer) if one["reason"] == "unchecked"]
    assert len(told) == len(watch.guard.off) and all(any(x in m for m in told) for x in off)


@contextlib.contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def test_the_watch_that_stepped_last_gives_taps_their_step(writer):
    first, second = Fake(writer), Fake(writer)
    first.watch.numbers.next, second.watch.numbers.next = 10, 20
    current_step = first.watch.port.current_step
    assert current_step() == 20
    first.step()
    assert current_step() == 11
    first.watch.close()
    assert current_step() == 20


def test_a_step_never_hides_the_writers_watches_from_another_thread(writer):
    fakes, seen = [Fake(writer), Fake(writer)], set()
    sys.setprofile(lambda *_: seen.add(len(writer._watches)))  # Wherever threads may switch.
    try:
        fakes[0].step()
    finally:
        sys.setprofile(None)
    assert seen == {2}


@pytest.mark.parametrize(
    "where",
    [
        "summaryd._watch.nested.leaves",
        "summaryd._watch.step.Step.let_go",
        "summaryd._watch.watch.Watch.use_scaler",
        "summaryd._writer.port.Port.defer",
        "summaryd._writer.port.Port.take_logged_step",
    ],
)
def test_an_error_around_a_step_or_in_closing_stays_inside(
    box, writer, lenient, monkeypatch, where
):
    fake = Fake(writer)
    with monkeypatch.context() as planted, Loop(fake.watch) as loop:
        planted.setattr(where, lambda *_: 1 / 0)
        loop.step(1.0)
    (incident,) = found(box, writer)
    assert "ZeroDivisionError" in incident["message"] and not fake.is_hooked
