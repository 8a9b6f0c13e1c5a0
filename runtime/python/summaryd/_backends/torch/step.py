"""One step of a PyTorch model. It reads main memory at once, and a device's results later."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, histograms, tensors
from summaryd._backends.torch.device_checks import DeviceChecks, Member, Probe
from summaryd._backends.torch.sizes import Sizes
from summaryd._process.frames import Frame
from summaryd._watch.checks import Check, Phase, Site
from summaryd._watch.step import Step

if TYPE_CHECKING:
    from summaryd._backends.torch.leads import Leads
    from summaryd._backends.torch.model import Model


class UpdateRun(NamedTuple):
    """What is kept of an optimizer's step, to run it again."""

    optimizer: weakref.ref[Any]
    frames: tuple[Frame, ...]
    has_closure: bool
    gradients: dict[int, Any]  # By the id of the weight. Only a risky update keeps them.


class _Nothing:
    """A copy that has arrived."""

    def ready(self) -> bool:
        return True

    def wait(self, seconds: float) -> bool:
        return True

    def give_up(self) -> None:
        pass

    def result(self) -> None:
        pass


class TorchStep(Step):
    def __init__(self, reads_at_once: bool = False, is_apart: bool = False) -> None:
        """With `reads_at_once`, a tensor on a device is read at its check.

        A step that `is_apart` has the checks of one call that is no part of training.
        """
        super().__init__()
        self._reads_at_once, self.is_apart = reads_at_once, is_apart
        self.devices = DeviceChecks(self)
        self.measures = Sizes(self)
        self.when_arrived: list[Callable[[], None]] = []
        self.loss_probes: list[Probe] = []  # On a device: of the losses that `backward` was given.

        # What the finders have chosen for this step.
        self.tape: Leads | None = None
        self.roots: list[Any] = []  # The entries of the tape that stay, and so hold its batches.
        self.can_replay = False  # The last step could have been replayed.
        self.checks_layers = True
        self.checks_flows = False  # Of the gradients between modules.
        self.sees_own_gradients = False  # Before the ranks exchange them.
        self.on_flagged: Callable[[Check, Tensor], None] | None = None  # For each that may be bad.

        # What has run.
        self.phase = Phase.INPUT  # Of the code that runs outside the model's modules.
        self.inner_calls = 0
        self.is_partial = False  # Its forward pass ran before it began.
        # By id: a tensor that was checked, its version then, and its check if it may be bad.
        self.seen: dict[int, tuple[weakref.ref[Tensor], int | None, Check | None]] = {}
        self.gradients = _native.SeenGradients()
        self.input_sites: dict[int, Site] = {}  # For the flagged inputs, by their storage.
        self.buffer_versions: list[int | None] | None = None  # Until the first call is seen.
        self.old_buffers: dict[str, Tensor] | None = None  # The small ones, from before the step.
        self.updates_run: dict[int, UpdateRun] = {}  # By slot, the last one.
        self.taken_gradients: list[tuple[Tensor, Tensor]] = []  # With their weights, during a skip.

    @property
    def has_backward(self) -> bool:
        return self.tape is not None and self.tape.has_backward

    @property
    def is_updating(self) -> bool:
        return self.phase is Phase.UPDATE

    def let_go(self) -> None:
        super().let_go()
        self.roots.clear()
        self.gradients = _native.SeenGradients()
        self.old_buffers, self.updates_run, self.taken_gradients = None, {}, []

    def return_gradients(self) -> None:
        """As zeros. The job may read them after its update, or they may be views of its buffer."""
        while self.taken_gradients:
            weight, gradient = self.taken_gradients.pop()
            if weight.grad is None:
                weight.grad = gradient.detach().zero_()

    def forget_gradients(self) -> None:
        """The job has gone on to its next batch, so it may have freed those of its updates."""
        self.updates_run = {slot: x._replace(gradients={}) for slot, x in self.updates_run.items()}

    def buffers_with_old_values(self, model: Model) -> list[tuple[Tensor, Tensor]]:
        old = self.old_buffers or {}
        return [(x, old[n]) for n, x in model.buffers() if n in old and old[n].shape == x.shape]

    def _is_read_later(self, part: Tensor) -> bool:
        return not (part.is_cpu or self._reads_at_once)

    def check(self, tensor: Tensor, site: Site, phase: Phase) -> Check | None:
        """Returns None if the tensor is known to be finite."""
        self.count += 1
        if tensors.READER.is_plain_and_finite(tensor, self.trace, site.number):
            return None
        check = None
        for part in tensors.float_parts(tensor):
            if not part.is_cpu and device.in_capture(part.device):
                break
            if self._is_read_later(part):
                if tensors.is_readable(part):
                    check = check or self._describe(tensor, site, phase)
                    self.devices.add(check, part, tensor)
            elif (stats := tensors.quick_stats(part)) and stats.kinds:
                check = check or self._describe(tensor, site, phase)
                self.add(check, stats)
            elif stats:
                self.trace.note_finite(site.number, stats.magnitude)
        if check is not None and self.on_flagged is not None:
            self.on_flagged(check, tensor)
        return check

    def check_many(
        self, many: list[Tensor], sites: list[Site], phase: Phase, measures: bool = False
    ) -> list[tuple[int, Check]]:
        """Like `check` for each, but faster. Returns the checks that may be bad, with indexes.

        One check may stand for several tensors on a device. With `measures`, the trace also gets
        each one's sum of squares.
        """
        first, checks = self.count, []
        groups: dict[tuple[torch.device, torch.dtype], list[Member]] = collections.defaultdict(list)
        indexes = []
        for index in tensors.READER.check_many(
            many, self.trace, [site.number for site in sites], measures
        ):
            tensor = many[index]
            parts = tensors.float_parts(tensor)
            if parts and all(map(self._fits_a_group, parts)):
                indexes.append(index)
                for part in filter(tensors.is_readable, parts):
                    member = Member(
                        device.in_memory_order(part), tensor, sites[index], first + index + 1
                    )
                    groups[part.device, part.dtype].append(member)
                continue
            self.count = first + index
            if check := self.check(tensor, sites[index], phase):
                checks.append((index, check))
        self.count = first + len(many)
        if groups and not device.in_capture(next(iter(groups))[0]):
            like = Check(sites[0], phase, "", (), 0, _native.next_order())
            for members in groups.values():
                self.devices.add_many(like, members, measures)
            checks.append((indexes[0], like))
        return checks

    def _fits_a_group(self, part: Tensor) -> bool:
        return (
            self._is_read_later(part)
            and part.element_size() > 1
            and device.in_memory_order(part).is_contiguous()
        )

    def probe(self, values: object) -> Probe:
        """Looks at tensors with no wait, and reports nothing."""
        probe = Probe()
        for tensor in tensors.tensors_in(values):
            for part in filter(tensors.is_readable, tensors.float_parts(tensor)):
                if not self._is_read_later(part):
                    probe.stats = tensors.bad_stats(part) or probe.stats
                elif not device.in_capture(part.device):
                    self.devices.probe(probe, part)
        return probe

    def read(self, number: Tensor, take: Callable[[float], object]) -> None:
        """Passes on the value of a tensor with one element, once it has arrived."""
        for part in filter(tensors.is_readable, tensors.float_parts(number)[:1]):
            if not self._is_read_later(part):
                take(part.item())
            elif not device.in_capture(part.device):
                self.devices.read([part.detach().reshape(())], lambda values: take(values[0]))

    def then(self, callback: Callable[[], object]) -> None:
        """Calls it once the results of all checks so far have arrived."""
        self.send()
        if self.receive():
            callback()
        else:
            self.expect(_Nothing(), lambda _: callback())

    def _describe(self, tensor: Tensor, site: Site, phase: Phase) -> Check:
        check = Check(site, phase, tensors.dtype_of(tensor), tensors.shape_of(tensor), self.count)
        check.order, check.evaluating = _native.next_order(), self.is_apart
        check.masked = type(tensor.grad_fn).__name__.startswith("MaskedFill")
        return check

    def send(self) -> None:
        self.devices.send()

    def known_through(self) -> float:
        self.send()
        self.receive()
        return self.devices.known_through()

    def receive(self) -> bool:
        has_all = super().receive()
        if has_all and self.when_arrived and self.devices.is_idle():
            callbacks, self.when_arrived = self.when_arrived, []
            for callback in callbacks:
                callback()
        return has_all

    def add_histograms(
        self, kind: str, named: Iterable[tuple[str, Tensor | None]], scale: Tensor | None = None
    ) -> None:
        """Counts the values, divided by `scale`, now. They are logged when the step is judged."""
        counted = self.histograms[kind]
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, tensor in named:
            if tensor is None or not tensors.has_memory(tensor) or not tensor.numel():
                continue
            floats = tensors.floats_of(tensor.coalesce() if tensor.is_sparse else tensor)
            if floats is None or not floats.numel():
                continue
            if not floats.is_cpu:
                groups.setdefault((floats.device, floats.dtype), {})[name] = floats.detach()
            else:
                counted[name] = _native.count(
                    name, floats if scale is None else floats / scale.cpu()
                )

        def keep(names: list[str], host: list[Tensor]) -> None:
            counted.update(zip(names, histograms.finish(host), strict=True))

        for group in groups.values():
            copy = histograms.start(list(group.values()), scale)
            self.expect(copy, functools.partial(keep, list(group)))
