"""Programs of many shapes, each with one fault, under `run --watch` and with a watch by hand."""

import re
import textwrap
from typing import NamedTuple

import pytest

from support import forked
from support.forked import HEAD


class Case(NamedTuple):
    """A line that begins with `#> ` is for the watch by hand."""

    text: str
    op: str | None
    step: int = 3
    severity: str = "critical"
    first: dict | None = None  # More fields of the incident's `first`.
    status: int = 0


CODEBOOK = """
    class Quantizer(nn.Linear):
        def forward(self, x):
            def use(): self.codes = self.book.detach().clone()
            def update():
                new = x.sum(0) / x.sum()  # guilty
                {write}
            for part in ({order}): part()
            return (super().forward(x) - self.codes).square().mean()
    model = Quantizer(4, 4); model.book = nn.Parameter(torch.rand(4))
    optimizer = sgd(model.parameters())
    #> watch = summaryd.watch(model, optimizer)
    for step in range(5):
        fit(optimizer, model(batch(step)))
        #> watch.step()
    """
ROUND_TRIP = """
    import pickle
    class Model(nn.Linear):
        def forward(self, x):
            z = x.clone(); z /= x.sum()  # guilty
            y = super().forward(x) * {}
            self.logged = x[x > 5].mean().item()
            return y
    model = Model(4, 4); optimizer = sgd(model.parameters())
    #> watch = summaryd.watch(model, optimizer)
    for step in range(5):
        fit(optimizer, model(batch(step)).mean())
        #> watch.step()
    """
BY_TRANSFORM = """
    from torch.func import grad, jacrev, vjp, vmap
    model = mlp(); params = {{name: p.detach() for name, p in model.named_parameters()}}
    #> watch = summaryd.watch(params)
    calls, one = [], torch.ones(())
    def errors(params, x):
        calls.append(t)
        y = F.dropout(torch.func.functional_call(model, params, (x,)), 0.1).float()
        return {}  # guilty
    def loss_of(params, x): return errors(params, x).mean()
    for t in range(5):
        x = batch(t)
        {}
        params = {{name: p - 0.01 * grads[name].sum_to_size(p.shape) for name, p in params.items()}}
        #> watch.step()
    assert calls.count(3) == calls.count(2)
    """
FAULTS = {"sqrt": "((y.square() + 1) * x.sum()).sqrt()", "div": "y / x.sum()"}
TRANSFORMS = {
    "vjp": "grads, _ = vjp(loss_of, params, x)[1](one)",
    "vjp_of_a_vector": "(grads,) = vjp(lambda p: errors(p, x), params)[1](torch.ones(6, 1))",
    "jacrev": "grads = jacrev(errors)(params, x)",
    "jacrev_in_chunks": "grads = jacrev(errors, chunk_size=2)(params, x)",
    "jacrev_by_sample": "grads = vmap(jacrev(loss_of), (None, 0), randomness='same')(params, x)",
    "grad_beside_jacrev": "grads = grad(loss_of)(params, x); jacrev(torch.sin)(x)",
}
INTO_GRAD = """
    from torch.func import grad, vjp, vmap
    w = nn.Parameter(torch.ones(4)); optimizer = sgd([w])
    #> watch = summaryd.watch([w], optimizer)
    def loss_of(weights, x):
        y = weights["w"] * x
        y = y.sqrt()  # guilty
        return (y * 2).mean()
    for t in range(6):
        x = batch(t)
        w.grad = ({})["w"].detach().sum_to_size(4)
        optimizer.step()
        #> watch.step()
    """
CALLS_INTO_GRAD = {
    "grad": "grad(loss_of)({'w': w}, x)",
    "grad_by_sample": "vmap(grad(loss_of), (None, 0))({'w': w}, x)",
    "vjp": "vjp(loss_of, {'w': w}, x)[1](torch.ones(()))[0]",
    "grad_by_detached_weights": "grad(loss_of)({'w': w.detach()}, x)",
}
LOGGED_NAN = """
    class Model(nn.Linear):
        def forward(self, x):
            self.logged = x[x > 5].mean().item(), (x / 0).numpy()
            number = 1.0 if x.any() else np.nan
            return super().forward(x) * {}  # guilty
    model = Model(4, 4); optimizer = sgd(model.parameters())
    #> watch = summaryd.watch(model, optimizer)
    for step in range(5):
        fit(optimizer, model(batch(step)).mean())
        #> watch.step()
    """
SAME_ADDRESS = """
    class Model(nn.Linear):
        def forward(self, x):
            values = [1.0 if x.any() else np.{}] * 4
            freed = [z.data_ptr() for z in [(torch.arange(4) / 0).half() for _ in range(50)]]
            new = [torch.tensor(values, dtype=torch.half) for _ in range(50)]
            return super().forward(x) * max(new, key=lambda z: z.data_ptr() in freed)  # guilty
    model = Model(4, 4); optimizer = sgd(model.parameters())
    #> watch = summaryd.watch(model, optimizer)
    for step in range(5):
        fit(optimizer, model(batch(step)).mean())
        #> watch.step()
    """
WAYS_BACK = {
    "deepcopy": "copy.deepcopy(z)",
    "pickle": "pickle.loads(pickle.dumps(z))",
    "numpy": "torch.from_numpy(z.numpy().mean(0))",
    "a_list": "torch.tensor(z[0].tolist())",
    "item": "z.mean().item()",
    "a_number_of_numpy": "float(z.numpy().mean())",
}
CASES = {
    **{f"a_modules_{name}": Case(ROUND_TRIP.format(x), "div") for name, x in WAYS_BACK.items()},
    "a_derivative_that_numpy_passes_on": Case(
        """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x * 2
            @staticmethod
            def backward(ctx, gradient): return torch.from_numpy(gradient.numpy() * 2)
        model = nn.Linear(4, 4, bias=False); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, Twice.apply(model(batch(step))).square().sqrt().mean())  # guilty
            #> watch.step()
        """,
        "sqrt",
    ),
    **{
        f"{name[2:]}_after_a_logged_nan": Case(LOGGED_NAN.format(x), None, first={"name": name})
        for name, x in (("a tensor", "torch.tensor(number)"), ("a number", "number"))
    },
    **{
        f"{value}_at_the_address_of_a_freed_one": Case(
            SAME_ADDRESS.format(value), None, first={"name": "a tensor"}
        )
        for value in ("inf", "nan")
    },
    "advantages": Case(
        """
        policy, critic = mlp(), mlp(); optimizer = sgd([*policy.parameters(), *critic.parameters()])
        #> watch = summaryd.watch(nn.ModuleDict({"policy": policy, "critic": critic}), optimizer)
        states, rewards = torch.zeros(5, 6, 4), torch.zeros(5, 6)
        for step in range(5):
            with torch.no_grad():
                for t in range(5):
                    states[t] = torch.rand(6, 4)
                    rewards[t] = policy(states[t]).flatten() * (step != 3)
                gains = torch.zeros_like(rewards)
                for t in reversed(range(4)):
                    gains[t] = rewards[t] + 0.9 * gains[t + 1]
            flat = gains.reshape(-1)
            flat = (flat - flat.mean()) / flat.std()  # guilty
            rows = torch.randperm(30)[:10]
            x = states.reshape(30, 4)[rows]
            fit(optimizer, (policy(x)[:, 0] * flat[rows]).mean() + critic(x).square().mean())
            #> watch.step()
        """,
        "div",
    ),
    "rollout_buffer": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters()); scores = torch.zeros(5, 6)
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            for t in range(5):
                with torch.no_grad():
                    score = (model(batch(0)).abs() * (step != 3 or t != 2)).log()  # guilty
                scores[t] = score[:, 0]
                scores[t] *= 0.5
            fit(optimizer, (model(batch(0)) * scores.sum(0)).mean())
            #> watch.step()
        """,
        "log",
    ),
    "through_numpy": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters()); returns = np.zeros((6, 1), "f")
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            x = batch(step)
            returns[:] = (x / x.sum(1, keepdim=True))[:, :1].numpy()  # guilty
            fit(optimizer, F.mse_loss(model(batch(0)), torch.tensor(returns)))
            #> watch.step()
        """,
        "div",
    ),
    "preprocessing_long_before": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        raw = torch.rand(30, 4); raw[20] = -1
        features = raw.sqrt()  # guilty
        del raw
        for step in range(5):
            fit(optimizer, model(features[step * 6 : step * 6 + 6]).mean())
            #> watch.step()
        """,
        "sqrt",
    ),
    "in_place_in_a_data_set": Case(
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 30
            def __getitem__(self, i):
                x = torch.rand(4) - float(i == 20)
                return x.log_()  # guilty
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for x in torch.utils.data.DataLoader(Data(), 6):
            fit(optimizer, model(x).mean())
            #> watch.step()
        """,
        "log",
    ),
    "teacher": Case(
        """
        class Teacher(nn.Linear):
            def forward(self, x):
                return super().forward(F.dropout(x) / x.sum())  # guilty
        teacher, model = nn.Sequential(Teacher(4, 1)).eval(), mlp()
        optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            with torch.inference_mode(): target = teacher(batch(step))
            fit(optimizer, F.mse_loss(model(batch(step)), target.clone()))
            #> watch.step()
        """,
        "div",
        first={"name": "teacher.0"},
    ),
    "bare_tensors": Case(
        """
        means = torch.rand(6, 4, requires_grad=True); optimizer = sgd([means])
        #> watch = summaryd.watch([means], optimizer)
        for step in range(5):
            far = (means * batch(step)).square().sum(1).sqrt()  # guilty
            fit(optimizer, far.mean())
            #> watch.step()
        """,
        "sqrt",
    ),
    "bare_tensors_by_hand": Case(
        """
        w, b = torch.rand(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
        #> watch = summaryd.watch([w, b])
        for step in range(5):
            for _ in range(2):
                ((batch(step) @ w).log() + b).mean().backward()  # guilty
            for p in (w, b):
                p.data -= 0.001 * p.grad
                p.grad = None
            #> watch.step()
        """,
        "log",
    ),
    "new_tensors_at_each_step": Case(
        """
        params = [torch.rand(4, 1, requires_grad=True)]
        #> watch = summaryd.watch(params)
        for step in range(5):
            loss = (batch(step) @ params[0]).abs().sqrt().mean()  # guilty
            grads = torch.autograd.grad(loss, params)
            with torch.no_grad(): params = [p - 0.01 * g for p, g in zip(params, grads)]
            params = [p.requires_grad_() for p in params]
            #> watch.step()
        """,
        "sqrt",
    ),
    "the_op_in_an_update_by_hand": Case(
        """
        model = nn.Linear(4, 1, bias=False)
        #> watch = summaryd.watch(model)
        for step in range(5):
            model.zero_grad(); model(batch(step)).mean().backward()
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad / model.weight.grad.norm()  # guilty
            #> watch.step()
        """,
        "div",
        first={"name": "weight", "phase": "update"},
    ),
    "the_op_in_a_last_update_by_hand": Case(
        """
        def main():
            w = torch.rand(4, 1, requires_grad=True)
            #> global watch; watch = summaryd.watch([w])
            for step in range(4):
                #> step and watch.step()
                w.grad = None; (batch(step) @ w).mean().backward()
                w.data.addcdiv_(w.grad, w.grad.abs(), value=-0.01)  # guilty
        main()
        """,
        "addcdiv",
        first={"name": "w"},
    ),
    "the_op_in_a_functional_update": Case(
        """
        params = {"w": torch.rand(4, 1)}
        #> watch = summaryd.watch(params)
        each = torch.func.vmap(torch.func.grad(lambda p, x: (x @ p["w"]).sum()), (None, 0))
        for step in range(5):
            g = each(params, batch(step))["w"].mean(0)
            params["w"] = params["w"] - 0.01 * g / g.norm()  # guilty
            #> watch.step()
        """,
        "div",
    ),
    "values_that_pass_by_the_arguments": Case(
        """
        TRACE = {}
        class Guide(nn.Linear):
            def forward(self, x): TRACE["z"] = super().forward(x)
        class Prior(nn.Module):
            def forward(self):
                TRACE["score"] = TRACE.pop("z").square().sum().sqrt()  # guilty
        guide, prior = Guide(4, 1, bias=False), Prior(); optimizer = sgd(guide.parameters())
        #> watch = summaryd.watch(guide, optimizer)
        for step in range(5):
            guide(batch(step)); prior()
            fit(optimizer, TRACE.pop("score") * 2)
            #> watch.step()
        """,
        "sqrt",
    ),
    "a_write_after_the_update": Case(
        """
        w = nn.Parameter(torch.rand(4, 1)); optimizer = sgd([w])
        #> watch = summaryd.watch([w], optimizer)
        for step in range(5):
            fit(optimizer, (batch(0) @ w).mean())
            with torch.no_grad(): w /= batch(step).sum()  # guilty
            #> watch.step()
        """,
        "div",
    ),
    "fast_weights": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fast = {name: p / batch(step).sum() for name, p in model.named_parameters()}  # guilty
            fit(optimizer, torch.func.functional_call(model, fast, batch(0)).mean())
            #> watch.step()
        """,
        "div",
    ),
    "an_optimizer_that_never_steps": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model)
        for step in range(5):
            optimizer.zero_grad()
            (model(batch(0)) / batch(step).sum()).mean().backward()  # guilty
            for p in model.parameters(): p.data -= 0.01 * p.grad
            #> watch.step()
        """,
        "div",
    ),
    "copies_and_views_with_no_gradient": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            x = batch(step).log()  # guilty
            x = copy.deepcopy(torch.einsum("ij,jk->ik", x, torch.ones(4, 4)))
            x = torch.view_as_real(torch.fft.fft(x))[..., 0].clone()
            x[:, 1] += model(batch(0))[:, 0]
            fit(optimizer, x.square().mean())
            #> watch.step()
        """,
        "log",
    ),
    "a_loss_that_a_compiled_module_keeps": Case(
        """
        class Router(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                self.balance = x.log().mean() * y.mean()  # guilty
                return y
        model = Router(4, 1); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        compiled = torch.compile(model, backend="eager")
        for step in range(5):
            fit(optimizer, compiled(batch(step)).mean() + model.balance)
            #> watch.step()
        """,
        "log",
    ),
    "a_weight_that_a_module_finds_in_a_global": Case(
        """
        class Scaled(nn.Linear):
            def forward(self, x):
                return super().forward(x) * (gain * x.sum()).sqrt()  # guilty
        model, gain = Scaled(4, 1), nn.Parameter(torch.ones(()))
        optimizer = sgd([gain, *model.parameters()])
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(step)).mean())
            #> watch.step()
        """,
        "sqrt",
    ),
    **{
        f"through_{way}": Case(
            f"""
            model = mlp(); optimizer = sgd(model.parameters())
            #> watch = summaryd.watch(model, optimizer)
            for step in range(5):
                share = batch(step).sum() / batch(step).sum()  # guilty
                fit(optimizer, (model(batch(0)) * {value}).mean())
                #> watch.step()
            """,
            "div",
        )
        for way, value in (("a_number", "share.item()"), ("a_list", "torch.tensor(share.tolist())"))
    },
    "what_a_hook_takes_from_a_teacher": Case(
        """
        class Share(nn.Module):
            def forward(self, x): return x / x.sum()  # guilty
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        teacher, taken = nn.Sequential(Share(), nn.Linear(4, 1)), {}
        teacher[0].register_forward_hook(lambda module, args, y: taken.update(y=y))
        for step in range(5):
            with torch.no_grad(): teacher(batch(step))
            fit(optimizer, (model(batch(0)) - taken["y"]).square().mean())
            #> watch.step()
        """,
        "div",
    ),
    "data_beside_a_metric": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        rows = np.ones((5, 6, 4), "f"); rows[3, 2] = np.nan
        for step in range(5):
            (batch(step).sum() / batch(step).sum()).item()
            fit(optimizer, model(torch.tensor(rows[step])).mean())
            #> watch.step()
        """,
        None,
        first={"phase": "input", "sample": 2},
    ),
    "a_last_update_that_makes_new_tensors": Case(
        """
        def main():
            weights = {"w": torch.rand(4), "b": torch.rand(1)}
            #> watch = summaryd.watch(weights)
            loss_of = lambda weights: (batch(0) @ weights["w"] + weights["b"]).mean()
            for step in range(4):
                #> step and watch.step()
                for name, gradient in torch.func.grad(loss_of)(weights).items():
                    weights[name] = weights[name] - gradient / (3 - step)  # guilty
        main()
        """,
        "div",
    ),
    "state_that_leaves_the_weights_finite": Case(
        """
        class Lion(torch.optim.Optimizer):
            def step(self):
                for x in self.param_groups[0]["params"]:
                    self.state[x]["mean"] = x.grad / x.grad.norm()  # guilty
                    x.data -= 0.01 * self.state[x]["mean"].sign()
        model = mlp(); optimizer = Lion(model.parameters(), {})
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(0)).mean() * (step != 3))
            #> watch.step()
        """,
        "div",
    ),
    "a_buffer_that_an_earlier_update_saw": Case(
        """
        class Annealed(nn.Linear):
            def forward(self, x):
                self.left -= 1
                return super().forward(x) / self.left  # guilty
        critic, actor = Annealed(4, 1), mlp(); critic.register_buffer("left", torch.tensor(2.0))
        both = [sgd(actor.parameters()), sgd(critic.parameters())]
        #> watch = summaryd.watch(nn.ModuleDict({"actor": actor, "critic": critic}), both)
        for optimizer in both:
            fit(optimizer, critic(batch(0) + actor(batch(0))).mean())
        #> watch.step()
        """,
        "div",
        step=0,
    ),
    "a_learning_rate": Case(
        """
        model = mlp(); optimizer = torch.optim.Adam(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            optimizer.param_groups[0]["lr"] = float(np.sqrt(2.5 - step))
            fit(optimizer, model(batch(0)).mean())
            #> watch.step()
        """,
        None,
        first={"name": "lr", "phase": "input"},
    ),
    "sampling_that_crashes": Case(
        """
        model = nn.Linear(4, 4).eval().requires_grad_(False)
        #> watch = summaryd.watch(model)
        for temperature in (1, 0.5, 0):
            logits = model(batch(0)) / temperature  # guilty
            torch.multinomial(logits.softmax(-1), 1)
        """,
        "div",
        step=0,
        status=1,
    ),
    "writes_through_views": Case(
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(0)); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            y = model(batch(0)).mul_(2).reshape(6, 4).exp().clone()
            y.diagonal().mul_(step != 3)
            fit(optimizer, y[:, 2:].log().mean())  # guilty
            #> watch.step()
        """,
        "log",
    ),
    "a_number_that_is_counted_down": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters()); left = torch.tensor(4.0)
        #> watch = summaryd.watch(model, optimizer)
        for step in range(4):
            y = (model(batch(0)).abs() * 0 + left - 0.5).log()
            left -= 1
            fit(optimizer, (y - 9 * (step == 3) + 1).sqrt().mean())  # guilty
            #> watch.step()
        """,
        "sqrt",
    ),
    "large_data_that_is_changed_in_place": Case(
        """
        model = nn.Linear(1024, 1); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            array = np.full((128, 1024), 0.5, "f"); array[5, 7] = np.nan if step == 3 else 1
            share = np.nanmean((torch.zeros(2) / torch.arange(2)).numpy())
            x = torch.from_numpy(array).log_()  # guilty
            fit(optimizer, model(x).mean())
            #> watch.step()
        """,
        None,
        first={"sample": 5},
    ),
    "torch_func": Case(
        """
        model = mlp(); params = {name: p.detach() for name, p in model.named_parameters()}
        #> watch = summaryd.watch(params)
        def loss_of(params, x):
            y = torch.func.functional_call(model, params, (x,))
            return (y * x.sum()).square().sum().sqrt()  # guilty
        for step in range(5):
            grads = torch.func.grad(loss_of)(params, batch(step))
            params = {name: p - 0.01 * grads[name] for name, p in params.items()}
            #> watch.step()
        """,
        "sqrt",
    ),
    **{
        f"{op}_under_{name}": Case(BY_TRANSFORM.format(fault, call), op)
        for op, fault in FAULTS.items()
        for name, call in TRANSFORMS.items()
    },
    **{
        f"an_optimizer_that_takes_{name}": Case(INTO_GRAD.format(call), "sqrt")
        for name, call in CALLS_INTO_GRAD.items()
    },
    "a_loss_inside_vjp_keeps_its_own_name": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        def loss_of(weights):
            y = torch.func.functional_call(model, weights, batch(0))
            return (y / batch(step).sum()).square().mean()  # guilty
        for step in range(5):
            (grads,) = torch.func.vjp(loss_of, dict(model.named_parameters()))[1](torch.ones(()))
            for name, p in model.named_parameters(): p.grad = grads[name].detach()
            optimizer.step()
            #> watch.step()
        """,
        "div",
        first={"name": "loss"},
    ),
    "vjp_under_autocast": Case(
        """
        weights = {"w": torch.rand(4, 1)}
        #> watch = summaryd.watch(weights)
        def loss_of(weights):
            y = (batch(0) @ weights["w"]).float()  # guilty
            return y.mean() * (1e7 if step == 3 else 1)
        for step in range(5):
            with torch.autocast("cpu", torch.float16): loss, pull = torch.func.vjp(loss_of, weights)
            weights = {"w": weights["w"] - 0.01 * pull(torch.ones(()))[0]["w"]}
            #> watch.step()
        """,
        "_to_copy",
    ),
    "a_jacobian_by_the_input_in_the_loss": Case(
        """
        model = mlp()
        #> watch = summaryd.watch(model)
        for step in range(5):
            x = batch(step)
            x = x / x.sum()  # guilty
            model.zero_grad()
            (model(batch(0)).mean() + torch.func.jacrev(model)(x).square().mean()).backward()
            for p in model.parameters(): p.data -= 0.01 * p.grad
            #> watch.step()
        """,
        "div",
    ),
    "an_optimizer_of_no_library": Case(
        """
        class Descent:
            def __init__(self, weights): self.weights = list(weights)
            def zero_grad(self):
                for p in self.weights: p.grad = None
            def step(self):
                for p in self.weights: p.data.add_(p.grad, alpha=-0.01)
        model = mlp(); optimizer = Descent(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, (model(batch(0)) / batch(step).sum()).mean())  # guilty
            #> watch.step()
        """,
        "div",
    ),
    "own_call": Case(
        """
        class Net(nn.Linear):
            def __call__(self, x): return self.forward(x / x.sum())  # guilty
        model = Net(4, 1); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(3, 5):
            fit(optimizer, torch.distributions.Normal(model(batch(step)), 1).rsample().mean())
        """,
        "div",
        step=0,
        status=1,
    ),
    "function_forward": Case(
        """
        class Unit(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y, x): return y / x.sum()  # guilty
            @staticmethod
            def backward(ctx, gradient): return gradient, None
        unit, model = Unit.apply, mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, loss := unit(model(batch(0)), batch(step)).mean())
            #> watch.step(loss)
        """,
        "div",
    ),
    "function_backward": Case(
        """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y, x): ctx.save_for_backward(x); return y * 2
            @staticmethod
            def backward(ctx, gradient):
                return gradient / ctx.saved_tensors[0].sum(), None  # guilty
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, Scale.apply(model(batch(0)), batch(step)).mean())
            #> watch.step()
        """,
        "div",
        first={"phase": "backward"},
    ),
    "forces_inside_the_model": Case(
        """
        class Energy(nn.Linear):
            def forward(self, x):
                lengths = (x.requires_grad_() * self.weight).norm(dim=1)  # guilty
                return torch.autograd.grad(lengths.tanh().sum(), x, create_graph=True)[0]
        model = Energy(4, 1, bias=False); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, (model(batch(step)) - 1).square().mean())
            #> watch.step()
        """,
        "linalg_vector_norm",
    ),
    "compiled_as_a_whole": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        @torch.compile(backend="aot_eager")
        def train(x):
            optimizer.zero_grad()
            loss = (model(x) * x.sum()).square().sum().sqrt()  # guilty
            loss.backward()
            optimizer.step()
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            train(batch(step))
            #> watch.step()
        """,
        "sqrt",
    ),
    "compiled_loss": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        @torch.compile(backend="aot_eager")
        def loss_of(x): return (model(x) / x.sum()).mean()  # guilty
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, loss_of(batch(step)))
            #> watch.step()
        """,
        "div",
    ),
    "muon": Case(
        """
        class Muon(torch.optim.Optimizer):
            def __init__(self, weights): super().__init__(weights, {"lr": 0.01})
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    x = p.grad / p.grad.norm()  # guilty
                    p.add_(1.5 * x - 0.5 * x @ x.T @ x, alpha=-0.01)
        model = nn.Linear(4, 2, bias=False); optimizer = Muon(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(step)).mean())
            #> watch.step()
        """,
        "div",
        first={"phase": "update"},
    ),
    "after_the_backward_pass": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            optimizer.zero_grad(); model(batch(0)).mean().backward()
            for p in model.parameters(): p.grad.data.div_(batch(step).sum())  # guilty
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            #> watch.step()
        """,
        "div",
    ),
    "an_average_of_the_weights": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters()); average = copy.deepcopy(model)
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(0)).mean())
            for mean, p in zip(average.parameters(), model.parameters()):
                mean.data.add_(p.data).div_(step - 3)  # guilty
            #> watch.step()
        """,
        "div",
        first={"name": "copy of 0.weight"},
    ),
    "an_average_that_is_made_anew": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        shadow = copy.deepcopy(model.state_dict())
        for step in range(5):
            fit(optimizer, model(batch(0)).mean())
            for name, weight in model.state_dict().items():
                mean = (0.9 * shadow[name] + 0.1 * weight) / (step != 3)  # guilty
                shadow[name] = mean.clone()
            #> watch.step()
        """,
        "div",
        first={"name": "shadow.2.weight"},
    ),
    "a_loss_that_a_module_keeps": Case(
        """
        class Router(nn.Linear):
            def forward(self, x):
                self.balance = (super().forward(x) * x.sum()).square().sum().sqrt()  # guilty
                return super().forward(x)
        model = Router(4, 1); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(step)).mean() + model.balance)
            #> watch.step()
        """,
        "sqrt",
    ),
    "exits_on_its_loss": Case(
        """
        def main():
            model = mlp(); optimizer = sgd(model.parameters())
            #> global watch; watch = summaryd.watch(model, optimizer)
            for step in range(5):
                loss = (model(batch(0)) / batch(step).sum()).mean()  # guilty
                if not loss.isfinite(): sys.exit()
                fit(optimizer, loss)
                #> watch.step()
        main()
        """,
        "div",
    ),
    "generation": Case(
        """
        class Net(nn.Linear):
            def forward(self, x, mask):
                return (super().forward(x / x.sum()) + mask).softmax(-1)  # guilty
        model, mask = Net(4, 6), torch.full((6, 6), -torch.inf).triu(1)
        #> watch = summaryd.watch(model)
        with torch.no_grad():
            for call in range(400): model(batch(3 if call == 350 else 0), mask)
        """,
        "div",
        step=0,
        severity="warning",
    ),
    "a_loaded_weight": Case(
        """
        model = nn.Sequential(nn.Embedding(9, 4), mlp()); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        saved = copy.deepcopy(model.state_dict()); saved["0.weight"].numpy()[3] = np.nan
        model.load_state_dict(saved)
        for step in range(2):
            fit(optimizer, model(torch.tensor([step + 3])).mean())
            #> watch.step()
        """,
        None,
        step=0,
        first={"name": "0.weight", "phase": "input"},
    ),
    "a_checkpoint_that_is_loaded_later": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        saved = copy.deepcopy(model.state_dict()); saved["0.weight"].numpy()[0] = np.nan
        for step in range(5):
            fit(optimizer, model(batch(0)).mean())
            step == 3 and model.load_state_dict(saved)
            #> watch.step()
        """,
        None,
        first={"name": "0.weight", "phase": "input"},
    ),
    **{
        f"a_codebook_{name}": Case(CODEBOOK.format(write=write, order=order), "div")
        for name, write, order in (
            ("that_is_frozen", "self.book.requires_grad_(False).data.copy_(new)", "use, update"),
            ("that_is_replaced", "self.book = nn.Parameter(new)", "use, update"),
            ("that_is_used_at_once", "self.book.data.copy_(new)", "update, use"),
        )
    },
    "a_target_from_a_loader": Case(
        """
        labels = np.ones((30, 1), "f"); labels[20] = np.nan
        rows = [{"x": torch.rand(4), "label": label} for label in labels]
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for one in torch.utils.data.DataLoader(rows, 6, num_workers=1):
            fit(optimizer, F.mse_loss(model(one["x"]), one["label"]))  # guilty
            #> watch.step()
        """,
        None,
        first={"name": "batch.label", "phase": "input", "sample": 2},
    ),
    "a_row_of_an_array": Case(
        """
        array = np.ones((30, 4), "f"); array[22, 1] = np.nan
        table = torch.from_numpy(array)
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            x = table[torch.arange(6) + 6 * step]  # guilty
            fit(optimizer, model(x * 2).mean())
            #> watch.step()
        """,
        None,
        first={"name": "input", "phase": "input", "sample": 4},
    ),
    "a_number": Case(
        """
        model = mlp(); optimizer = sgd(model.parameters())
        #> watch = summaryd.watch(model, optimizer)
        for step in range(5):
            fit(optimizer, model(batch(0)).mean() * (np.nan if step == 3 else 1))  # guilty
            #> watch.step()
        """,
        None,
        first={"phase": "input"},
    ),
}
DATA = {
    "data_beside_a_metric",
    "large_data_that_is_changed_in_place",
    "a_target_from_a_loader",
    "a_row_of_an_array",
}


def text_of(case, by_hand):
    text = HEAD + textwrap.dedent(case.text)
    return "import summaryd\n" + text.replace("#> ", "") if by_hand else text


# The tests of one way share a process, and so are one test.
@pytest.mark.parametrize("by_hand", [False, True], ids=["--watch", "by hand"])
def test_each_program_gets_its_step_op_and_line(box, by_hand):
    scripts = {name: text_of(case, by_hand) for name, case in CASES.items()}
    outcomes = forked.run_each(box, scripts, *["--watch"] * (not by_hand))
    found, expected = {}, {}
    for name, case in CASES.items():
        folder, status, _, stderr, raised = outcomes[name]
        first = {"op": case.op, **(case.first or {})}
        for line in forked.guilty_lines(scripts[name]):
            first["source"] = f"{folder}/{line}"
        expected[name] = case.status, [(case.severity, case.step, first, name in DATA)], []
        told = [
            (
                one["severity"],
                one["step"],
                {key: (one["first"] or {}).get(key) for key in first},
                "data is bad" in box.cli("explain", one["id"], "--logdir", folder).stdout,
            )
            for one in raised
        ]
        found[name] = status, told, re.findall("summaryd: warning.*", stderr)
    wrong = [name for name in CASES if found[name] != expected[name]]
    assert not wrong, "\n".join(f"{x}: {found[x]},\n  not {expected[x]}" for x in wrong)


HEALTHY = {
    "metrics": """
        model = nn.Linear(4, 3); optimizer = sgd(model.parameters())
        for p in model.parameters(): pass
        for step in range(3):
            fit(optimizer, loss := model(batch(0)).square().mean())
            hits = torch.zeros(3); hits /= hits; hits += torch.full((3,), np.nan)
            ratio = model.weight.detach() / 0
            ema_mask = torch.zeros(3, 4).masked_fill(model.weight > 0, -np.inf)
            ema_of_hits = hits * 0.9
            score = model.weight.detach().abs(); score.masked_fill_(score > 0, np.inf)
        print((loss + 999).exp().item(), model(batch(0))[:0].mean().item())
        """,
    "derivatives_by_an_input": """
        torch.func.jacrev(torch.sqrt)(batch(3)).nan_to_num(0, 0, 0)
        loss_of = lambda weights, x: (x.sqrt() @ weights["w"]).mean()
        torch.func.vjp(loss_of, {"w": torch.rand(4)}, batch(3))[1](torch.ones(()))
        """,
    "a_jacobian_for_a_report": """
        model = mlp(); optimizer = sgd(model.parameters())
        def roots(weights): return (torch.func.functional_call(model, weights, batch(0)) * 0).sqrt()
        for step in range(3):
            torch.func.jacrev(roots)({name: x.detach() for name, x in model.named_parameters()})
            fit(optimizer, model(batch(0)).mean())
        """,
    "a_lazy_model_that_trains_later": """
        model, later = mlp(), nn.LazyLinear(1)
        optimizer, waiting = sgd(model.parameters()), sgd(later.parameters())
        w = torch.ones(2, requires_grad=True); w.sum().backward()
        fit(optimizer, model(batch(0)).mean()); fit(waiting, later(batch(0)).mean())
        """,
    "a_weight_that_is_mended": """
        model = nn.Linear(4, 3); optimizer = sgd(model.parameters())
        for step in range(3):
            fit(optimizer, model(batch(0)).mean())
            model.weight.data.div_(0).nan_to_num_(0, 1, -1)
        """,
    "tools": """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x * 2
        model = mlp(); optimizer = sgd(model.parameters())
        fit(optimizer, model(batch(0)).mean()); model(batch(0)).mean().backward()
        torch.__future__.set_swap_module_params_on_conversion(True); model.double()
        torch.jit.trace(lambda x: Twice.apply(x), batch(0))
        torch.eye(2).to_sparse_csr().mul_(np.inf).values().sum()
        """,
    "harmless_values_are_not_kept": """
        import weakref
        model = mlp(); optimizer = sgd(model.parameters())
        best, log, seen = torch.full((2,), np.inf), [], []
        for step in range(20):
            x = torch.rand(300, 400); seen.append(weakref.ref(x))
            best = best + x.mean(); log.append((x - 2).log().mean())
            fit(optimizer, model(x[:, :4]).mean())
        assert sum(one() is not None for one in seen) <= 3
        """,
}


def test_odd_but_healthy_programs_raise_nothing(box):
    scripts = {name: HEAD + textwrap.dedent(text) for name, text in HEALTHY.items()}
    for name, outcome in forked.run_each(box, scripts, "--watch").items():
        assert (outcome.status, outcome.incidents) == (0, []), (name, outcome.stderr)
        assert "summaryd: warning" not in outcome.stderr and "TracerW" not in outcome.stderr
