"""The walk through nested values, the budget for what is kept, and patches."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

from summaryd._process import patches
from summaryd._watch import keeping, nested

X = np.zeros(1)


@dataclasses.dataclass(slots=True, frozen=True)
class Record:
    a: object


class Both(collections.OrderedDict):
    """Each item is an attribute too, as in a model's output in Transformers."""

    def __init__(self, a):
        super().__init__(a=a)
        self.a = a


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ([1, (X,)], "v[1][0]"),
        ({3: X}, "v.3"),
        (Record(X), "v.a"),
        (types.SimpleNamespace(a=X), "v.a"),
        (collections.UserDict(a=X), "v.a"),
        (collections.defaultdict(list, a=X), "v.a"),
        (collections.namedtuple("Pair", "a b")(0, X), "v[1]"),
        (Both(X), "v.a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_leaf_is_named_and_replaced_in_a_copy(value, name):
    assert [(n, x) for n, x in nested.leaves(value, "v", np.ndarray) if x is X] == [(name, X)]
    made = nested.replace(lambda _: ..., value, np.ndarray)
    assert type(made) is type(value) and nested.find(made, np.ndarray) == []
    assert nested.find(made, type(...)) == [...] and nested.find(value, np.ndarray) == [X]
    assert getattr(made, "a", ...) is not X


def test_a_container_with_nothing_to_replace_stays_itself():
    plain = [1, 2]
    assert nested.replace(str, [plain, X], np.ndarray)[0] is plain


def test_the_walk_follows_the_arrays_and_not_the_rest():
    opened = []

    class Heard(type):
        def __getattribute__(cls, name):
            opened.append(name)
            return super().__getattribute__(name)

    many = [Heard("Item", (), {})()] * 100_000
    assert nested.find([many, X], np.ndarray) == [X] and 0 < len(opened) < 1000
    assert len(nested.find([X] * 5000, np.ndarray)) == 5000
    wide = functools.reduce(lambda inner, _: [X, *[inner] * 9], range(30), [])
    assert len(nested.find(wide, np.ndarray)) <= 100_000


def test_a_shelf_drops_the_oldest_storages_and_forgets_those_that_nothing_needs():
    shelf = keeping.Shelf(80)
    kept = [shelf.keep(np.zeros(1), key, 30) for key in range(3)]
    assert [one.get() is not None for one in kept] == [False, True, True]
    too_large = shelf.keep(np.zeros(1), 9, 81)
    assert too_large.get() is None and not shelf.fits(30)
    reference = kept.pop().get
    assert reference() is None and shelf.fits(50)


@pytest.mark.parametrize("first", [0, 1])
def test_patches_come_off_in_any_order(first):
    class Base:
        def method(self):
            return ""

    class Owner(Base):
        pass

    both = [patches.wrap(Owner, "method", lambda f, x, n=n: f(x) + n) for n in "ab"]
    both.pop(first).undo()
    assert Owner().method() == "ba"[first]
    both.pop().undo()
    assert "method" not in vars(Owner)


def test_a_leaf_is_found_in_a_deque_and_after_many_columns():
    leaf = np.zeros(1)
    batch = {**{f"column{n}": ["text"] * 8 for n in range(100)}, "x": collections.deque([leaf], 3)}
    assert nested.find(batch, np.ndarray) == [leaf]
    made = nested.replace(lambda _: 1, batch, np.ndarray)["x"]
    assert made == collections.deque([1]) and made.maxlen == 3
