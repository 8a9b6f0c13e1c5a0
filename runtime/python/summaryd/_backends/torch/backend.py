"""Puts together the parts of a watch for PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from summaryd._backends.torch import calls, evidence, internals, ranks
from summaryd._backends.torch.adoption import adopter
from summaryd._backends.torch.checker import Checker
from summaryd._backends.torch.flows import LayerFinder
from summaryd._backends.torch.layers import Layers
from summaryd._backends.torch.live import LiveFinder
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.replay import ReplayFinder
from summaryd._backends.torch.snapshot import Snapshot
from summaryd._backends.torch.updates import Updates
from summaryd._watch.backend import Backend, Finder, Peers
from summaryd._watch.keeping import Shelf
from summaryd._watch.options import Options
from summaryd._watch.watch import Watch


def open_watch(
    root: nn.Module,
    bare: Sequence[tuple[str | None, Tensor]],
    optimizers: Sequence[Any],
    scaler: Any,
    options: Options,
) -> tuple[Watch, Updates | None]:
    """`bare` has the weights of no module. The second result is None if the watch fails to open."""
    made: list[Updates] = []
    root = internals.uncompiled(root)

    def make_backend(watch: Watch) -> Backend:
        ranks.warn_if_unranked(watch.port)
        model, shelf = Model(watch.sites, root), Shelf(options.evidence_bytes)
        if bare:
            model.take_bare(list(bare))
        snapshot = Snapshot(model, options)
        layers = Layers(watch, model, shelf, before_training=snapshot.before_call)
        layer_finder = LayerFinder(watch, model)
        checker = Checker(watch, model, layers, layer_finder, snapshot)
        watch.step = checker.new_step()  # Before any hook, which another thread may run at once.
        finders: list[Finder] = [layer_finder]
        if options.ops:
            finders.insert(0, LiveFinder(watch, model, layers))
        elif options.replay:
            finders.insert(0, ReplayFinder(watch, model, layers, checker))

        updates = Updates(watch, model, checker)
        watch.undo.enter_context(adopter.serving(updates))
        for optimizer in optimizers:
            adopter.give(optimizer, updates)
        checker.use_scaler(scaler)
        watch.undo.enter_context(calls.listening(layers))
        model.on_change.append(functools.partial(calls.note_modules, layers))
        if holders := [x for _, x in model.modules() if internals.parameters_of(x)]:
            watch.ends_with([root, *holders])
        agrees = options.stops_updates and ranks.is_distributed()
        peers = ranks.Agreement(options.group, model) if agrees else Peers()

        checker.check_at_start(watch.step)
        made.append(updates)
        return Backend(checker, finders, snapshot, peers, evidence.FORMAT, "torch")

    watch = Watch([root], options, make_backend)
    return watch, made[0] if made else None
