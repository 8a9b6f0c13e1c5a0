"""Chooses what to run again of a bad step, and says why when that gives no answer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from summaryd._backends.torch import ranks, recorder, recording, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.checker import Checker
from summaryd._backends.torch.layers import Layers
from summaryd._backends.torch.leads import Leads
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.recount import LayerRecount
from summaryd._backends.torch.rerun import Rerun
from summaryd._backends.torch.reupdate import origin_in_update
from summaryd._backends.torch.step import TorchStep
from summaryd._backends.torch.tape import Entry
from summaryd._watch.backend import Finder, NotSeen, Question
from summaryd._watch.checks import Check, Phase, Replay, Site, Subject
from summaryd._watch.origins import Origin, Place
from summaryd._watch.watch import Watch

_COLLECTIVES = (
    "the model has collectives (FSDP or SyncBatchNorm), so one rank cannot replay it alone"
)
_RECEIVED = "this rank only received the value, in the exchange of gradients"
_NOT_RECORDED = "the step's loss was not computed by calls that the watch recorded"


class ReplayFinder(Finder):
    needs_old_weights = True

    def __init__(self, watch: Watch, model: Model, layers: Layers, checker: Checker) -> None:
        self._watch, self._model, self._layers = watch, model, layers
        self._has_collectives = ranks.is_distributed() and model.has_collectives()
        watch.undo.enter_context(recording.possible)
        watch.undo.enter_context(recording.with_compiler)
        self._leads = Leads(watch, model, checker)
        self._leads.recorder.stand_ins.shelf.limit = watch.options.evidence_bytes
        self._has_begun = False
        watch.undo.callback(self._leads.close)

    def begin(self, step: TorchStep) -> bool:
        """It expects an answer if the last step could have been replayed."""
        leads = self._leads
        is_whole = leads.has_backward and not leads.recorder.stand_ins.gap
        step.can_replay = is_whole and not self._has_collectives
        if self._has_begun:  # What was recorded before the watch opened is of its first step.
            leads.recorder.cut(leads)
            leads.recorder.recover()
        leads.begin(step)
        self._has_begun = True
        return step.can_replay

    def find(self, step: TorchStep, question: Question) -> Origin | None:
        is_received = question.cause is not None and question.cause.exchanged
        if is_received and step.sees_own_gradients:
            raise NotSeen(_RECEIVED, Replay.RECEIVED)
        own = recorder.thread.recorder
        was_listening = own.pause()
        try:
            origin = self._replay(step, question)
        except NotSeen as reason:
            if reason.replay is Replay.RECEIVED:
                raise
            raise NotSeen(f"{reason}. ops=True checks each op as it runs") from None
        finally:
            own.resume(was_listening)
        if origin is None and is_received:
            raise NotSeen(_RECEIVED, Replay.RECEIVED)
        return origin

    def _replay(self, step: TorchStep, question: Question) -> Origin | None:
        cause, leads, model = question.cause, self._leads, self._model
        if self._has_collectives and not (cause and cause.phase is Phase.UPDATE):
            raise NotSeen(_COLLECTIVES)
        if question.subject is not None:
            return self._follow(step, [question.subject], question)
        if leads.foreseen is not None and leads.foreseen[0] in leads.roots:
            return leads.foreseen[1]
        if cause is not None and cause.phase is Phase.UPDATE:
            return self._replay_update(step, cause, question)
        checks = (check for check in step.bad_checks() if not check.at_start)
        if step.updated_at and any(check.site.subject is Subject.WEIGHT for check in checks):
            raise NotSeen("the update has spoiled the weights. Give the watch the optimizer")
        recorded = leads.recorder
        pins = dict(self._pins_of_gradients(question))
        roots = [*leads.roots, *pins]
        # A module may have been handed a value through an attribute, and not as an argument.
        others = [result.entry for result in recorded.tape.results()] + list(recorded.escaped)
        others += [recorded.failed] if question.crashed and recorded.failed else []
        if not (roots or others):
            raise NotSeen(recorded.stand_ins.gap or _NOT_RECORDED)
        recount = LayerRecount(self._layers, step) if model.devices else None
        run = Rerun(self._watch.sites, model, step, leads, recount)
        run.gradient_pins = pins
        origin = run.find_origin(roots, others, question)
        if origin is not None and not origin.place.op:
            earlier = self._earlier_write(step, run.jobs_storage(origin), question)
            origin = earlier or self._write_in_call(step, origin.site) or origin
        gap = run.gap or recorded.stand_ins.gap
        if origin is None and (gap or step.updated_at or not leads.has_backward):
            raise NotSeen(gap or _NOT_RECORDED)
        if origin is not None and recount is not None:
            recount.replace_layer_checks()
        return origin

    def _earlier_write(self, step: TorchStep, storage: int, question: Question) -> Origin | None:
        """A tensor that needs a gradient is given to the tape, even if the step has written it."""
        own = self._leads.recorder
        if (write := own.stand_ins.last_write_to(storage)) is None:
            return None
        pin = own.tape.add(own, None, (write,), None)
        origin = self._follow(step, [pin], question._replace(subject=pin, crashed=False))
        return origin if origin is not None and origin.place.op else None

    def _write_in_call(self, step: TorchStep, site: Site | None) -> Origin | None:
        """A module may update a weight or a buffer in its `forward`, as a codebook does."""
        if site is None or site.subject not in (Subject.WEIGHT, Subject.BUFFER):
            return None
        model = self._model
        stored = dict(model.buffers()) | {own.name: x for own, x in model.all_weights()}
        spoiled = stored.get(site.name)
        if spoiled is None or not tensors.is_strided(spoiled):
            return None
        run = Rerun(self._watch.sites, model, step, self._leads, spoiled=spoiled)
        with contextlib.suppress(NotSeen):
            return run.find_write(self._leads.roots, site, spoiled)
        return None

    def _pins_of_gradients(self, question: Question) -> Iterator[tuple[Entry, Site]]:
        """The job may have computed a gradient itself, or changed one after the backward pass."""
        for own, weight in self._model.all_weights() if question.counts(Subject.GRADIENT) else ():
            gradient = weight.grad if weight.is_leaf else None
            if gradient is not None and (entry := self._leads.pin(gradient)):
                yield entry, own.gradient

    def _follow(self, step: TorchStep, pins: list[Entry], question: Question) -> Origin | None:
        """Runs only what the pinned tensors need."""
        run = Rerun(self._watch.sites, self._model, step, self._leads)
        origin = run.find_origin(pins, [], question._replace(cause=None))
        if origin is None and run.gap:
            raise NotSeen(run.gap)
        if origin is not None and question.cause and question.cause.phase is Phase.UPDATE:
            origin.sample, origin.is_data = None, False
            origin.site, origin.place = (
                question.cause.site,
                origin.place._replace(phase=Phase.UPDATE),
            )
        return origin

    def _replay_update(self, step: TorchStep, cause: Check, question: Question) -> Origin | None:
        name = cause.site.name
        for own, weight in self._model.all_weights():
            if own.name not in (name, name.rpartition(".")[0]):
                continue
            pin = self._leads.pin(weight)  # It has one if the job's own code has written to it.
            if pin is not None and (origin := self._follow(step, [pin], question)):
                return origin
            for update in step.updates_run.values():
                if origin := origin_in_update(self._watch.sites, self._model, update, weight):
                    return origin
            if not self._has_collectives and (origin := self._write_in_call(step, cause.site)):
                return origin
            if pin is None and not weight.requires_grad and weight.grad is None:
                return _as_it_came(weight, cause)
        raise NotSeen("the values from before the update are gone")

    def reasons_to_stay_finite(self, step: TorchStep, question: Question) -> list[str]:
        reasons = []
        if question.cause is not None and question.cause.site.subject is Subject.GRADIENT:
            reasons.append("a hook changed the gradients")
        roots = self._leads.roots if question.subject is None else [question.subject]
        if any(entry.call and entry.call.is_compiled for entry in taping.needed_by(roots)):
            reasons.append("compiled and eager code differ")
        return reasons


def _as_it_came(weight: Tensor, cause: Check) -> Origin | None:
    stats, place = tensors.bad_stats(weight), Place(None, Phase.INPUT)
    dtype, shape = tensors.dtype_of(weight), tensors.shape_of(weight)
    if stats is None:
        return None
    return Origin(place, stats, dtype, shape, tensors.storage_of(weight), site=cause.site)
