"""An op answers for a bad value only until NumPy writes over it."""

import textwrap

import pytest

from support.forked import HEAD, guilty_lines, place_of, run_each

PLACES = {
    "in a module": """
class Model(nn.Linear):
    def forward(self, x):
{deeper}
        return super().forward(x) * t
model = Model(4, 4); optimizer = sgd(model.parameters())
for step in range(5):
    fit(optimizer, model(batch(step)).mean())
""",
    "at the top": """
model = nn.Linear(4, 4); optimizer = sgd(model.parameters())
for step in range(5):
    x = batch(step)
{indented}
    fit(optimizer, (model(x) * t).mean())
""",
}
ARRAY = "a = np.zeros(4, 'f'); t = torch.from_numpy(a)\n"
REFILL = "\na[:] = 1; a[2] = 1 if x.any() else np.nan"
SQRT = "\nt = t * (x.sum() - 1).sqrt()  # guilty"
# Each has its code, and the op to name.
CASES = {
    "mended": ("t = x[0] / torch.arange(4); np.nan_to_num(t.numpy(), False, 0, 1)" + SQRT, "sqrt"),
    "mended far into a view": (
        "t = torch.ones(90, 4, 50).permute(2, 0, 1); t[40, 70] = 0; t = t.log().mul_(0)\n"
        "a = t.numpy(); a[np.isnan(a)] = 1; t = t[40, 70]" + SQRT,
        "sqrt",
    ),
    "refilled": ("t = torch.zeros(4) / 0; a = t.numpy()" + REFILL, None),
    "refilled with an infinity": (
        "t = torch.ones(4) / 0; a = t.numpy()" + REFILL.replace("nan", "inf"),
        None,
    ),
    "only ops write": (ARRAY + "t /= x.sum()  # guilty\nt[0] = 1; t.mul_(2)", "div"),
    "only read": ("t = torch.ones(4) / x.sum()  # guilty\nt.numpy().max(); t[0] = 1", "div"),
    "mended in part": ("t = x[0] / x.sum()  # guilty\nt.numpy()[0] = 1", "div"),
    "an infinity beside a write": (
        "t = 1 / torch.tensor([x.sum(), 1, 1, 1])  # guilty\nt.numpy()[3] = 2",
        "reciprocal",
    ),
    "a write through another wrapper": (
        ARRAY + "t.add_(x[0]).log_()  # guilty\ntorch.from_numpy(a[3:]).zero_()",
        "log",
    ),
    "a write by a module": (
        "t = 1 / torch.tensor([-0.0, x.sum(), 1, -0.0])  # guilty\n"
        "t.numpy().max(); t = nn.ReLU(inplace=True)(t)",
        "reciprocal",
    ),
    "refilled and reduced": (ARRAY + "t.div_(0)" + REFILL + "; t = t.mean()", None),
    "an array is refilled": (ARRAY + "t.div_(0)" + REFILL, None),
    "and wrapped again": (ARRAY + "t.div_(0)" + REFILL + "; t = torch.from_numpy(a)", None),
}


def script(place, code):
    indented, deeper = (textwrap.indent(code, " " * depth) for depth in (4, 8))
    return HEAD + PLACES[place].format(indented=indented, deeper=deeper)


@pytest.mark.parametrize("flags", [["--watch"], ["--watch", "--ops"]], ids=" ".join)
def test_the_damage_has_the_op_whose_value_is_still_there(box, flags):
    scripts = {(at, name): script(at, code) for at in PLACES for name, (code, _) in CASES.items()}
    found, expected = {}, {}
    for key, outcome in run_each(box, scripts, *flags).items():
        assert outcome.status == 0 and "summaryd: warning" not in outcome.stderr, outcome.stderr
        # At step 0, --ops tells of the value that the script has taken to NumPy.
        damage = [place_of(one) for one in outcome.incidents if one["step"] != 0]
        found[key] = [(step, op, [line] if op else []) for step, _, op, line in damage]
        expected[key] = [(3, CASES[key[1]][1], guilty_lines(scripts[key]))]
    assert not {key: one for key, one in found.items() if one != expected[key]}


def test_a_mended_array_is_not_blamed_for_bad_data(box):
    code = (
        ARRAY + "t += 1; t /= x.sum(); np.nan_to_num(a, False, 0, 1)\n"
        "y = np.full(4, 1 if x.any() else np.inf, 'f'); t = t * torch.from_numpy(y)  # guilty"
    )
    text = script("at the top", code)
    (incident,) = run_each(box, {"": text}, "--watch")[""].incidents
    assert place_of(incident)[2:] == (None, *guilty_lines(text))


HARMLESS = {
    "a global that a replay writes to": """
        count = torch.zeros(4); a = count.numpy()
        class Model(nn.Linear):
            def forward(self, x):
                count.mul_(1); a[0] = a[3] = 0; count.add_(1)
                return super().forward(x) / x.sum()
        model = Model(4, 4); optimizer = sgd(model.parameters())
        for step in range(5): fit(optimizer, model(batch(step)).mean())
        assert count[1] == 5
        """,
    "a map that is closed": """
        import mmap
        model = mlp(); fit(sgd(model.parameters()), model(batch(0)).mean())
        large = mmap.mmap(-1, 1 << 24); old = torch.frombuffer(large, dtype=torch.float32)
        old[-4:].log_(); large.resize(4096)
        new = torch.frombuffer(large, dtype=torch.float32)
        assert new.data_ptr() == old.data_ptr() and new.add_(1)[0] == 1
        """,
}


def test_the_job_keeps_its_memory_and_its_life(box):
    scripts = {name: HEAD + textwrap.dedent(code) for name, code in HARMLESS.items()}
    for outcome in run_each(box, scripts, "--watch").values():
        assert outcome.status == 0 and "summaryd: warning" not in outcome.stderr, outcome.stderr
