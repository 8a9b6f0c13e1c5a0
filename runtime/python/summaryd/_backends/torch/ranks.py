"""How the ranks of a torch.distributed job agree to skip an update or to raise."""

from __future__ import annotations

import collections
import datetime
import gc
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable

from summaryd import _native
from summaryd._backends.torch import internals
from summaryd._backends.torch.model import Model
from summaryd._process.errors import warn_once
from summaryd._watch.backend import Peers, Trouble
from summaryd._writer.port import Port

_MEETING = datetime.timedelta(seconds=30)
_watches: collections.Counter[str] = collections.Counter()  # By the name of their group.


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def warn_if_unranked(port: Port) -> None:
    """mp.spawn passes a rank its number as an argument, so the writer cannot learn it."""
    if is_distributed() and dist.get_rank() and not port.knows_its_rank():
        warn_once(
            f"the writer of rank {dist.get_rank()} takes itself for rank 0. Give every rank's "
            "writer rank=torch.distributed.get_rank(), so that a NaN is one incident"
        )


def wait_for_key(store: Any, key: str) -> bool:
    # In PyTorch 2.5, a wait() that times out leaves the store's connection hung.
    deadline = time.monotonic() + _MEETING.total_seconds()
    while not (is_there := bool(store.check([key]))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_there


class Agreement(Peers):
    """Joins the watches that the ranks of `group` make in the same order."""

    def __init__(self, group: Any, model: Model) -> None:
        self._group, self._model = group, model
        self._size = dist.get_world_size(group)
        self._everyone: bool | None = None
        self._joinable: weakref.WeakSet[Any] = weakref.WeakSet()
        members: Any = group or dist.group.WORLD
        self._store = internals.store_of(members)
        _watches[members.group_name] += 1
        self._key = f"summaryd/watch/{_watches[members.group_name]}"
        if self._store.add(self._key, 1) == self._size:
            self._store.compare_set(f"{self._key}/all", "", "yes")

    def _is_on(self) -> bool:
        """Whether every rank has this watch. Otherwise the all-reduce would hang."""
        if self._everyone is None:
            wait_for_key(self._store, f"{self._key}/all")
            # Whoever sets it first decides for all.
            self._everyone = self._store.compare_set(f"{self._key}/all", "", "no") == b"yes"
            if not self._everyone:
                _native.warn(
                    "not every rank has this watch, so each that has decides by itself whether to "
                    "skip or raise. Watch on every rank, or pass their group="
                )
            # The watch may have been given the model inside the wrapper.
            self._joinable.update(o for o in gc.get_objects() if issubclass(type(o), Joinable))
        if any(map(internals.is_in_join, self._joinable)):
            warn_once(
                "under join(), a rank that has run out of data cannot be asked, so each decides by "
                "itself whether to skip or raise"
            )
            return False
        return self._everyone

    def ask(self, own: Trouble) -> Trouble | None:
        """Asks all ranks in one all-reduce. It prefers a rank that made the damage."""
        if not self._is_on():
            return None
        world, rank = dist.get_world_size(), dist.get_rank()
        flag = 2 * world * (1 + own.is_own) + world - 1 - rank if own.damaged else int(own.spikes)
        # With offload the weights are in main memory, for which NCCL has no backend.
        kinds = internals.device_types_of(self._group or dist.group.WORLD) or ["cpu"]
        device = next((x.device for _, x in self._model.trainable()), torch.device("cpu"))
        if "cpu" in kinds or device.type not in kinds:
            device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        tensor = torch.tensor([flag], dtype=torch.int32, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        flag = int(tensor.item())
        first = world - 1 - flag % world
        return Trouble(
            flag > 1, flag == 1, other_rank=first if flag > 1 and first != rank else None
        )
