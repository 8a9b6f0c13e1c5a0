"""The state from before a step is the step's own arguments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from summaryd._backends.jax import sums
from summaryd._backends.jax.calls import Call
from summaryd._watch import backend
from summaryd._watch.checks import Subject


class Snapshot(backend.Snapshot):
    def put_back(self, call: Call) -> bool:
        leaves: dict[int, Any] = {}
        used: set[int] = set()
        for output, index in call.plan.restored.items():
            old, new = call.old[index], call.new[output]
            if sums.is_deleted(old):
                raise RuntimeError(f"the step has donated {call.plan.input_names[index]}")
            # The next step may donate the outputs, so no two of them may be one array.
            is_fit = isinstance(old, jax.Array) and id(old) not in used
            if isinstance(new, jax.Array) and not (is_fit and old.dtype == new.dtype):
                old = jnp.array(old, new.dtype)
            leaves[output] = old
            used.add(id(old))
        call.replace_outputs(leaves)
        return bool(leaves)

    def old_weights(self, call: Any) -> dict[str, Any]:
        if not isinstance(call, Call) or call.plan is None:
            return {}
        return {
            site.name: call.old[index]
            for index, site in call.plan.state.items()
            if site.subject is not Subject.STATE and not sums.is_deleted(call.old[index])
        }
