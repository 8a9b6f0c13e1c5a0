"""`ops=True`: checks each ATen op, to name the one that made a bad value, and its source line."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from summaryd._places import NAN, POS_INF, Phase, Subject, kinds_of
from summaryd._watching import tensors
from summaryd._watching.forward import Forward
from summaryd._watching.record import Mark, Site
from summaryd._watching.session import Session
from summaryd._watching.state import State

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
# What these give, or are given to write into, may be any bytes at all.
_UNINITIALIZED = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "empty_permuted",
        "new_empty",
        "new_empty_strided",
        "resize",
        "resize_as",
        "set",
    ]
)
_OVERWRITING = frozenset(
    [
        "copy",
        "fill",
        "zero",
        "normal",
        "uniform",
        "bernoulli",
        "random",
        "exponential",
        "_foreach_copy",
        "_foreach_zero",
    ]
)
_MAX_TAINTED = 100_000


class OpTracer(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True  # They pass unseen, as all but ATen's do.

    def __init__(self, session: Session, forward: Forward, state: State) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session, self._forward, self._state = session, forward, state
        # Storages whose bad values are accounted for.
        self._tainted: set[int] = set()
        # The last op's results, which get their autograd node only once it has returned.
        self._last: tuple[list[Tensor], Site, str, str] | None = None
        # Left to skip a frame by itself, the compiler would raise under fullgraph=True.
        self._stance = torch.compiler.set_stance("force_eager")
        self.__enter__()  # type: ignore[no-untyped-call]

    def start_step(self) -> None:
        self._tainted.clear()
        self._last = None

    def close(self) -> None:
        """Leaves the modes above it in place. From another thread, it can only fall silent."""
        self._last = None
        self._stance.__exit__(None, None, None)
        if self not in _python_dispatch._get_current_dispatch_mode_stack():
            return
        above = []
        while _python_dispatch._get_current_dispatch_mode() is not self:
            above.append(_python_dispatch._pop_mode())
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        for mode in reversed(above):
            _python_dispatch._push_mode(mode)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, session = kwargs or {}, self._session
        if session.busy or not session.open or func.namespace != "aten":
            return func(*args, **kwargs)
        self._hook_last()
        backward = tensors.in_backward()
        if func.is_view or (
            backward and not torch.is_grad_enabled() and self._forward.running() is None
        ):
            return func(*args, **kwargs)

        op = func.overloadpacket.__name__.removesuffix("_")
        names = [argument.name for argument in func._schema.arguments]
        bound = {**dict(zip(names, args, strict=False)), **kwargs}
        written, outs = _written_by(func)
        unread = {*outs, *(written if op in _OVERWRITING else ())}
        read = [
            leaf for _, leaf in tensors.leaves([v for k, v in bound.items() if k not in unread])
        ]
        ignored = backward or op in _UNINITIALIZED or op.endswith("_like") or op.startswith("new_")
        before = (
            [] if ignored else [(x, tensors.stats_now(x)) for x in read if isinstance(x, Tensor)]
        )
        result = func(*args, **kwargs)

        results = tensors.tensors_in([result, *(bound.get(name) for name in written)])
        running = self._forward.running()
        phase = Phase.FORWARD if running else session.phase
        name = running.name if running else _PLACES[phase]
        source = _source()
        self._last = (results, session.sites.get(name, Subject.FLOW), op, source)
        if op in _UNINITIALIZED:
            self._tainted.update(map(_storage_of, results))
        elif not backward:
            given = self._account_for(before, read, phase)
            if "batch_norm" in op:  # It writes the running statistics without saying so.
                results = results + [x for x, stats in before if stats is None]
            self._judge(results, given, name, phase, op, source)
        return result

    def _account_for(self, before: list[tuple[Tensor, Any]], read: list[Any], phase: Phase) -> int:
        """The kinds that an op was given. A bad tensor that nothing made is data."""
        session, given = self._session, 0
        for value in read:
            if isinstance(value, float) and not math.isfinite(value):
                given |= NAN if math.isnan(value) else POS_INF
        for tensor, stats in before:
            given |= kinds_of(stats)
            if stats is None or phase is not Phase.LOSS or _storage_of(tensor) in self._tainted:
                continue
            self._tainted.add(_storage_of(tensor))
            if tensor.grad_fn is None and not tensor.requires_grad:
                site = session.sites.get("target", Subject.INPUT)
                session.record.marks.append(Mark(site, Phase.INPUT, tensor, stats))
        return given

    def _judge(
        self, results: list[Tensor], given: int, name: str, phase: Phase, op: str, source: str
    ) -> None:
        session = self._session
        if len(self._tainted) > _MAX_TAINTED:
            self._tainted.clear()
        for tensor in results:
            stats = tensors.stats_now(tensor)
            if stats is None:
                continue
            self._tainted.add(_storage_of(tensor))
            if given & NAN or (given and not stats[0]):
                continue
            subject = {Phase.INPUT: Subject.INPUT, Phase.BACKWARD: Subject.FLOW}.get(
                phase, Subject.INNER
            )
            mark = Mark(
                self._state.buffer_site(tensor) or session.sites.get(name, subject),
                phase,
                tensor,
                stats,
            )
            mark.op, mark.source, mark.given_kinds = op, source, given
            session.record.marks.append(mark)
            return

    def _hook_last(self) -> None:
        if self._last is None:
            return
        (results, site, op, source), self._last = self._last, None
        for node in {result.grad_fn for result in results if result.requires_grad}:
            if node is not None:
                function = getattr(node, "_forward_cls", None)  # The user's own.
                name = op if function is None else function.__name__
                node.register_hook(functools.partial(self._after_node, site, name, source))

    def _after_node(
        self, site: Site, op: str, source: str, made: Sequence[Any], given: Sequence[Any]
    ) -> None:
        session = self._session
        if not session.open:
            return
        with session:
            for gradient in made:
                stats = None if gradient is None else tensors.stats_now(gradient)
                if stats is not None and not tensors.kinds_in(given):
                    mark = Mark(site, Phase.BACKWARD, gradient, stats)
                    mark.op, mark.source = op, source
                    mark.given_kinds = tensors.kinds_saved_by(torch._C._current_autograd_node())
                    session.record.marks.append(mark)
                    return


# What to call the code that runs outside every module.
_PLACES = {
    Phase.INPUT: "data",
    Phase.LOSS: "loss",
    Phase.BACKWARD: "gradients",
    Phase.UPDATE: "optimizer",
}


@functools.cache
def _written_by(func: Any) -> tuple[list[str], list[str]]:
    """The names of the arguments that an op writes, and of those among them that are `out`."""
    written = [
        a for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write
    ]
    return [a.name for a in written], [a.name for a in written if a.is_out]


def _storage_of(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def _source() -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename[-500:]}:{frame.f_lineno}"
