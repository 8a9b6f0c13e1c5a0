"""Which watch an unmodified script's model gets, and how that watch numbers its steps."""

from support import forked
from support.forked import HEAD


def test_the_scripts_own_run_and_step_after_a_resume_with_a_late_writer(box):
    script = f"""{HEAD}
import summaryd
model, writer = mlp(), None
optimizer = torch.optim.Adam(model.parameters())
optimizer.state.update({{
    p: dict(step=torch.tensor(60.0), exp_avg=p.data * 0, exp_avg_sq=p.data * 0)
    for p in model.parameters()
}})
for step in range(60, 66):
    fit(optimizer, (model(batch(0)) / (step - 64)).mean())
    writer = writer or (step == 62 and summaryd.SummaryWriter("logs"))
"""
    (incident,) = forked.run_each(box, {"late": script}, "--watch")["late"].incidents
    assert (incident["run"], incident["step"], incident["first"]["op"]) == ("logs", 64, "div")


def test_a_watch_outlives_a_dropped_wrapper_of_modules_that_train_on(box):
    def script(start, update):
        return f"""{HEAD}
encoder, head = nn.Linear(4, 4), mlp(); weights = [*encoder.parameters(), *head.parameters()]
{start}
for t in range(5):
    both = nn.Sequential(encoder, head) if t in (0, 3) else both
    x = batch(t)
    F.binary_cross_entropy(both(x / x.sum()).sigmoid(), torch.ones(6, 1)).backward()  # guilty
    {update}
"""

    scripts = {
        "an optimizer": script("optimizer = sgd(weights)", "optimizer.step()"),
        "by hand": script("", "for p in weights: p.data -= 0.01 * p.grad"),
    }
    for name, outcome in forked.run_each(box, scripts, "--watch").items():
        ((step, _, op, line),) = map(forked.place_of, outcome.incidents)
        assert (step, op, [line]) == (3, "div", forked.guilty_lines(scripts[name])), name


def test_each_trial_that_wraps_one_module_anew_has_its_own_steps(box):
    script = f"""{HEAD}
core = nn.Linear(4, 4)
for trial in range(2):
    model = nn.Sequential(core, nn.Tanh()); optimizer = sgd(model.parameters())
    for t in range(5): fit(optimizer, model(batch(0)).mean() / batch(t * trial).sum())
"""
    (incident,) = forked.run_each(box, {"sweep": script}, "--watch")["sweep"].incidents
    assert (incident["step"], incident["first"]["op"]) == (3, "div")


def test_the_copies_of_a_spoiled_model_are_one_incident(box):
    script = f"""{HEAD}
server = mlp()
for turn in range(3):
    states = []
    for client in range(2):
        model = copy.deepcopy(server); optimizer = sgd(model.parameters())
        for step in range(4):
            fit(optimizer, (model(batch(0)) / batch(step + client * 4).sum()).mean())
        states.append(model.state_dict())
    server.load_state_dict({{key: (x + states[1][key]) / 2 for key, x in states[0].items()}})
"""
    (incident,) = forked.run_each(box, {"fedavg": script}, "--watch")["fedavg"].incidents
    assert (incident["step"], incident["first"]["op"]) == (3, "div")


def test_damage_in_the_first_step_is_told_by_the_counter_of_the_running_loop(box):
    loops = {
        "for step in range(600, 606): train()": 600,
        "for step, x in enumerate('ab', 600): train()": 600,
        "for step in range(600, 606):\n  if (model(batch(0)) / 0).mean().isinf(): sys.exit()": 600,
        "while run.step < 602:\n  with torch.no_grad(): pass\n  train(); run.step += 1": 600,
        "it = 599\nwhile it < 602:\n  it += 1\n  if it % 2: continue\n  train()": 600,
        "for step in range(40, 43): train(); run.step += 1": 0,
        "try: 1 / 0\nexcept Exception:\n  for step in range(600, 606): train()": 600,
        "for iteration in range(6):\n  model = mlp(); optimizer = sgd(model.parameters())\n"
        "  fit(optimizer, model(batch(0)).mean() / (5 - iteration))": 0,
        "for epoch in range(7, 9):\n  for step in range(3): train()": 0,
        "for step in range(1, 4): train()": 0,
        "for step in range(1, 9):\n  model(batch(0))\n  if step % 4 == 0: train()": 0,
        "for step in range(50): pass\nfor _ in 'ab': train()": 0,
        "for _ in 'ab':\n  for step in range(128): pass\n  train()": 0,
        "for _ in 'ab': step = 50; run.step += 512; train()": 0,
    }
    start = f"""{HEAD}
class Run: pass
run, model = Run(), mlp(); run.step, optimizer = 600, sgd(model.parameters())
def train(): fit(optimizer, (model(batch(0)) / 0).mean())
"""
    outcomes = forked.run_each(box, {loop: start + loop for loop in loops}, "--watch")
    told = {loop: [one["step"] for one in outcomes[loop].incidents] for loop in loops}
    assert told == {loop: [step] for loop, step in loops.items()}


def test_a_resumed_script_that_logs_nothing_is_told_by_its_counter(box):
    loops = {
        "for step in range(600, 606): t = step - 600": 603,
        "for t in range(6): step, self.global_step = 5000, 600 + t": 603,
        "for t in range(6): global_step = 512 * (t + 1)": 3,
        "for t in range(6): step = t + 1": 3,
        "for t in range(6): epoch, step = 5, 4 * t + 2": 3,
    }
    start = f"{HEAD}class Run: pass\nself, model = Run(), mlp(); sgd = sgd(model.parameters())\n"
    scripts = {x: f"{start}{x}; fit(sgd, (model(batch(0)) / (t - 3)).mean())" for x in loops}
    outcomes = forked.run_each(box, scripts, "--watch")
    told = {loop: [one["step"] for one in outcomes[loop].incidents] for loop in loops}
    assert told == {loop: [step] for loop, step in loops.items()}
