"""The parts that a framework supplies to a watch. Each base class is a part that does nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from summaryd._watch import evidence
from summaryd._watch.checks import Check, Replay, Subject
from summaryd._watch.origins import Origin, likeliest
from summaryd._watch.step import Step

# What is lost when the guard turns a part off. `guard.EVERYTHING` is for all the rest.
LAYERS = "the inputs and the layers' outputs are no longer checked"
FLOWS = "gradients are no longer checked as the backward pass makes them"
FINDING = "the op and the line that made a bad value are no longer looked for"
STOPPING = "bad updates are no longer stopped"
RANKS = "each rank now decides by itself whether to stop an update"
HISTOGRAMS = "the histograms and norms of weights and gradients are no longer logged"
EVIDENCE = "the batch of a bad step is no longer saved"


class Update(Protocol):
    """One call of an optimizer."""

    @property
    def slot(self) -> int:
        """Its index in `Step.sizes`. Optimizers of the same weights share one."""


class Checker:
    """Looks at tensors, and adds the checks to a step. Its hooks may add more at any time."""

    def new_step(self) -> Step:
        return Step()

    def begin(self, step: Any) -> None:
        """Runs once the finders have begun the step."""

    def is_training(self, step: Any) -> bool:
        """Whether the step under way is likely to have an update."""
        return True

    def check_inputs(self, step: Any, batch: Any) -> None:
        """For data that the user hands over."""

    def check_losses(self, step: Any, losses: Any) -> None:
        """For losses that the user or a trainer hands over, before the update or after it."""

    def cannot_explain(self, step: Any, logged_loss: float | None) -> bool:
        """Whether it is sure that the step's end will name no cause for a value just logged."""
        return False

    def as_it_stands(self, step: Any, logged_loss: float | None) -> AbstractContextManager[bool]:
        """For the middle of a step. Gives whether the step can be examined and judged now.

        A bad loss that the job has computed counts inside the block, but not after it, since the
        job may yet discard that loss.
        """
        return nullcontext(False)

    def check_gradients(self, step: Any, update: Any) -> None:
        """Runs before the update, where the framework gives the watch a turn there."""

    def check_state(self, step: Any) -> None:
        """Checks what the step leaves behind."""

    def check_unfinished(self, step: Any, crashed: bool) -> None:
        """Gathers what was seen of a step that is cut short."""

    def count_histograms(self, step: Any) -> None:
        """Fills in `step.histograms`."""

    def count_exactly(self, step: Any) -> None:
        """Counts the bad values of which the checks have told only the kinds."""

    def read_scale(self, step: Any) -> None:
        """Fills in `step.scale`."""


class Question(NamedTuple):
    """What a finder is asked."""

    cause: Check | None  # What the checks blame. None if the job crashed with no damage in sight.
    damaged: bool
    crashed: bool
    # The order of blame: the origin to name is that of the first group which has a bad value.
    groups: Sequence[tuple[Subject, ...]]
    # For a call that belongs to no step: what the backend has kept to run that call again.
    subject: Any = None

    def counts(self, subject: Subject) -> bool:
        return any(subject in group for group in self.groups)

    def first_origin(
        self, origins_of: Callable[[tuple[Subject, ...]], Iterable[Origin | None]]
    ) -> Origin | None:
        """`origins_of` gives the origins of the bad tensors of one group."""
        return next(filter(None, (likeliest(origins_of(group)) for group in self.groups)), None)


class NotSeen(BaseException):
    """A finder has no answer, and says why. The model's code cannot catch it as an Exception."""

    def __init__(self, reason: str, replay: Replay = Replay.UNAVAILABLE) -> None:
        super().__init__(reason)
        self.replay = replay


class Finder:
    """Looks for the op that made a bad value. This one has only the checks to go by."""

    is_live = False  # It follows the ops as they run, so it is cheap to ask about any bad value.
    needs_old_weights = False  # It must be asked before the update, so a device is waited for.

    def begin(self, step: Any) -> bool:
        """Returns whether it expects to have an answer. If not, the next finder begins too."""
        return True

    def find(self, step: Any, question: Question) -> Origin | None:
        """Returns None if the step stayed finite when it ran again. May raise `NotSeen`."""
        raise NotSeen(
            "without replay=False, the watch names the op and your line of code", Replay.NONE
        )

    def reasons_to_stay_finite(self, step: Any, question: Question) -> list[str]:
        """Why a replay may not have met the value, as far as the facts show."""
        return ["compiled and eager code differ"]


class Snapshot:
    """Knows the state from before a step, and how to keep a bad step from changing it."""

    def drop(self, step: Any, update: Any) -> None:
        """Keeps an update that is about to run from changing anything."""

    def put_back(self, step: Any) -> bool:
        """Undoes what a damaged step has changed. Returns whether that undid an update."""
        return False

    def old_weights(self, step: Any) -> dict[str, Any]:
        """For the evidence. Empty if they are gone or too large."""
        return {}


class Trouble(NamedTuple):
    damaged: bool = False
    spikes: bool = False
    is_own: bool = True  # This rank made the damage, and did not only receive it.
    # Where the damage began, if the ranks agree that it was not here.
    other_rank: int | None = None


class Peers:
    """The other ranks of the job."""

    def ask(self, own: Trouble) -> Trouble | None:
        """Returns what all ranks agree on, or None if this rank decides alone."""
        return None


@dataclasses.dataclass(frozen=True)
class Backend:
    checker: Checker = dataclasses.field(default_factory=Checker)
    finders: Sequence[Finder] = (Finder(),)  # The first is the one that is asked.
    snapshot: Snapshot = dataclasses.field(default_factory=Snapshot)
    peers: Peers = dataclasses.field(default_factory=Peers)
    evidence_format: evidence.Format = evidence.NPZ
    framework: str = ""  # Advice is given in its words.
