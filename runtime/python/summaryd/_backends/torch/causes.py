"""Decides whether a bad step is replayed, and puts what the replay finds into the step's log."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from summaryd._backends.torch import evidence, internals, ops, ranks, recount, replay
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.session import Session
from summaryd._backends.torch.state import State
from summaryd._backends.torch.tape import Tape
from summaryd._watch.checks import Check, Phase, Replay, Subject
from summaryd._watch.replays import REPLAY_IS_OFF, Unavailable, blame, reason_of

_COLLECTIVES = (
    "the model has collectives (FSDP or SyncBatchNorm), so one rank cannot replay it alone"
)
_RECEIVED = "this rank only received the value, in the exchange of gradients."
_DEVICE_FAILED = (
    "after a device-side assert nothing more runs. To find the op, run the step with ops=True, or "
    "on the CPU."
)
_NOT_RECORDED = (
    "the watch saw no call of the model with gradients, as when the whole step is compiled"
)


class Update(NamedTuple):
    """A call of `optimizer.step`."""

    optimizer: Any
    source: tuple[str, int] | None
    gradients: dict[int, Tensor]  # By the id of the weight. The job may clear them before step().


class CauseFinder:
    def __init__(
        self, session: Session, model: nn.Module, state: State, forward: Forward, tape: Tape | None
    ) -> None:
        self._session, self._model, self._state = session, model, state
        self._forward, self._tape = forward, tape
        self._live = (
            ops.LiveTracer(session, forward.running, state.site_of) if session.options.ops else None
        )
        self.has_collectives = ranks.is_distributed() and replay.holds_collectives(model)
        self.updates: list[Update] = []  # Those of this step.
        self._is_done = self._had_contained = False
        self.is_troubled = False  # This step has damage, or something else that is news.

    def start_step(self) -> None:
        self.updates, self._is_done, self.is_troubled = [], False, False
        if self._live is not None:
            self._live.reset()

    def examine(self, is_updated: bool, crashed: bool = False, is_last: bool = True) -> None:
        """Looks for the op behind a new cause, once in a step. All results must have arrived.

        Without `is_last`, it will be called again when the step ends and its loss is known.
        """
        session, log = self._session, self._session.log
        if self._is_done or not (log.result().bad or crashed):
            return
        preview, cause = session.preview()
        is_wanted = preview.has_new_cause or (crashed and not preview.damaged)
        is_contained = cause is not None and not (preview.damaged or preview.skipped)
        self.is_troubled |= is_wanted or preview.damaged or is_contained > self._had_contained
        self._had_contained |= is_contained
        if is_wanted and self._is_waited_for():
            recount.count_survivors(log)
        if is_wanted and not is_updated and not log.evidence.weights:
            self._keep_weights()
        if self._live is not None:
            is_harmless = not (preview.damaged or preview.skipped)
            if cause and is_last and (is_wanted or is_harmless):
                self._is_done = is_wanted
                self._live.blame_cause(cause, preview.damaged)
            return
        if not is_wanted:
            return
        self._is_done = True
        if self._tape is None:
            log.note = REPLAY_IS_OFF
        elif cause is not None and cause.exchanged and self._state.sees_own_gradients:
            log.replay, log.note = Replay.RECEIVED, _RECEIVED
        else:
            try:
                self._replay(
                    self._tape,
                    cause if preview.has_new_cause else None,
                    preview.damaged,
                    is_updated,
                    crashed,
                )
            except (Exception, Unavailable) as error:  # It must never reach the job.
                log.replay = Replay.UNAVAILABLE
                log.note = f"{reason_of(error)}. ops=True checks each op as it runs."

    def _is_waited_for(self) -> bool:
        return self._tape is not None or self._session.options.on_nonfinite != "alert"

    def count_the_rest(self) -> None:
        """For the end of a step that was examined before its update."""
        if self._is_done and self._is_waited_for() and not self._session.log.lost:
            recount.count_survivors(self._session.log)

    def give_up(self, crashed: bool = False) -> None:
        """The device has failed, or has not answered in time."""
        log, was_done, self._is_done = self._session.log, self._is_done, True
        if was_done:
            return
        log.replay = Replay.UNAVAILABLE if self._tape is not None else Replay.NONE
        log.note = _DEVICE_FAILED if log.lost else "the device did not answer in time for a replay."
        preview, cause = self._session.preview()
        if crashed and not preview.damaged:
            with_nan = (c for c, stats in log.bad.items() if stats.nan)
            if cause := cause or min(with_nan, key=log.order_of, default=None):
                cause.fatal = True

    def _keep_weights(self) -> None:
        session, state = self._session, self._state
        named = self._model.named_parameters(remove_duplicate=False)
        weights: dict[str, Tensor] = {internals.without_wrappers(name): x for name, x in named}
        weights |= {name: state.saved_buffers.get(name, (x, x))[1] for name, x in state.buffers()}
        if (
            not self.has_collectives
            and sum(map(evidence.size_of, weights.values())) <= session.options.evidence_bytes
        ):
            session.log.evidence.weights = {
                name: copy
                for name, x in weights.items()
                if (copy := evidence.FORMAT.copy_of(x)) is not None
            }

    def _replay(
        self, tape: Tape, cause: Check | None, damaged: bool, is_updated: bool, crashed: bool
    ) -> None:
        session, log = self._session, self._session.log
        layers = recount.LayerRecount(session, self._forward) if session.devices else None
        run = replay.Replay(self._state, self._forward, layers)
        if cause is not None and cause.phase is Phase.UPDATE and is_updated:
            self._replay_update(run, cause)
            return
        if crashed:
            tape.add_last_call()
        if self.has_collectives or not tape.entries:
            raise Unavailable(_COLLECTIVES if self.has_collectives else _NOT_RECORDED)
        if is_updated and any(c.site.subject is Subject.WEIGHT and not c.at_start for c in log.bad):
            raise Unavailable("the update has spoiled the weights. Give the watch the optimizer")
        buffer = cause.site.name if cause and cause.site.subject is Subject.BUFFER else None
        # Beside damage, a gradient that a scaler discards is not the cause.
        gradients_count = not (session.is_scaled and damaged)
        origin = run.find_origin(self._model, tape, gradients_count, buffer, crashed)
        if origin is None:
            if run.gap or is_updated or not tape.has_backward:
                raise Unavailable(
                    run.gap or "the step's loss was not computed by calls that the watch recorded"
                )
            log.replay, log.note = Replay.NOT_REPRODUCED, self._why_finite(cause)
            if cause is not None and cause.exchanged:
                log.replay, log.note = Replay.RECEIVED, _RECEIVED
            return
        log.replay = Replay.REPRODUCED
        if layers is not None:
            layers.replace_layer_checks()
            cause = cause and (session.preview()[1] or cause)
        is_data = not origin.place.op and origin.site is None
        if is_data and cause is not None and cause.phase <= Phase.FORWARD:
            cause.batch = origin.place.batch  # The layer checks know more about this tensor.
            return
        check = blame(session, origin, cause, cause.site if cause and run.wrote_buffer else None)
        check.fatal = cause is None

    def _replay_update(self, run: replay.Replay, cause: Check) -> None:
        named = [
            (name, x)
            for name, x in self._state.trainable()
            if cause.site.name == name or cause.site.name.rpartition(".")[0] == name
        ]
        for _, weight in named:
            for update in self.updates:
                # Another optimizer may have side effects, and L-BFGS needs its closure.
                kind = type(update.optimizer)
                is_plain = (
                    kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS
                )
                if is_plain and id(weight) in update.gradients:
                    origin = run.find_update_origin(
                        update.optimizer, weight, update.gradients[id(weight)], update.source
                    )
                    if origin is not None and origin.place.op:
                        self._session.log.replay = Replay.REPRODUCED
                        blame(self._session, origin, cause, cause.site)
                        return
        raise Unavailable("the values from before the update are gone")

    def _why_finite(self, cause: Check | None) -> str:
        reasons = ["a kernel is not deterministic", "the hardware is at fault"]
        if self._forward.inner_calls == 0 and any(self._model.children()):
            reasons.insert(0, "compiled and eager code differ")
        if cause is not None and cause.site.subject is Subject.GRADIENT:
            reasons.insert(0, "a hook or the code after backward() changed the gradients")
        return f"the step stayed finite when it ran again. So {', or '.join(reasons)}."
