"""The programs, and what the harness must know about each."""

import dataclasses
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "programs"
NOTHING_TO_WATCH = "--watch found nothing to watch"
NO_OP_TO_CHECK = "--ops checked nothing"
CANNOT_SKIP = "a watch cannot stop an update that no torch.optim optimizer makes"


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    libraries: tuple[str, ...] = ("torch",)  # Their names on PyPI.
    is_compiled: bool = False  # It runs torch.compile or tf.function, which --ops turns off.
    true_notices: tuple[str, ...] = ()  # How the warnings of summaryd that are true of it start.
    # Faults are planted within so many updates from its start: 0 for none, and None for all.
    planted_updates: int | None = None
    ranks: int = 1
    folder: Path = FOLDER

    @property
    def path(self):
        return self.folder / f"{self.name}.py"


# These vary the shape of a job, and need only what `./dev test` installs.
_SHAPES = [
    Program("actor_threads", planted_updates=0),  # Its threads wait for one that has crashed.
    Program("autocast_and_checkpoints", planted_updates=0),  # Its scaler drops bad gradients.
    Program("auxiliary_loss"),
    Program("bare_tensors", true_notices=(CANNOT_SKIP,)),
    Program("compiled_attention", is_compiled=True),
    Program("compiled_model", is_compiled=True),
    Program("compiled_step", is_compiled=True),
    Program("compiled_whole_step", is_compiled=True),
    Program("custom_functions"),
    Program("frozen_teacher"),
    Program("functional_gradients", true_notices=(CANNOT_SKIP,)),
    Program("gan"),
    Program("interrupted_fit", ("keras", "jax"), true_notices=(NO_OP_TO_CHECK,), planted_updates=0),
    Program("lbfgs"),
    Program("long_evaluation"),
    Program("muon_with_average"),
    Program("odd_batches"),
    Program("optimizer_each_round"),
    Program("optimizer_per_parameter"),
    Program("ppo"),
    Program("preview_then_validation"),
    Program("replaced_parameters", planted_updates=12),  # Then every weight is replaced.
    Program("resized_storages"),
    Program("rollouts"),
    Program("second_derivatives"),
    Program("sweep", planted_updates=20),
    Program("training_threads", planted_updates=0),  # Its updates come in no fixed order.
    Program("two_ranks", ranks=2),
    Program("warning_lines"),
]
_LIBRARIES = [
    Program("accelerate_accumulation", ("accelerate",)),
    Program("deepxde_poisson", ("deepxde",)),
    Program("diffusers_ddpm", ("diffusers",)),
    Program("fabric_language_model", ("lightning",)),
    Program("fastai_tabular", ("fastai",), true_notices=(CANNOT_SKIP,)),
    Program("flax_classifier", ("flax",), true_notices=(NO_OP_TO_CHECK,), planted_updates=0),
    Program("geometric_graphs", ("torch-geometric",)),
    Program("gpytorch_regression", ("gpytorch",)),
    Program("keras_on_jax", ("keras", "jax"), true_notices=(NO_OP_TO_CHECK,), planted_updates=0),
    Program(
        "keras_on_tensorflow", ("keras", "tensorflow-cpu"), is_compiled=True, planted_updates=0
    ),
    Program("keras_on_torch", ("keras", "torch")),
    Program("lightning_autoencoder", ("lightning",), planted_updates=8),  # Then it resumes.
    Program("pyro_regression", ("pyro-ppl",)),
    Program("sb3_agents", ("stable-baselines3",)),
    Program("sentence_pairs", ("sentence-transformers",)),
    Program("skorch_grid_search", ("skorch",)),
    Program("timm_optimizers", ("timm",)),
    Program("transformers_trainer", ("transformers",)),
    Program("trl_lora", ("trl", "peft")),
]
PROGRAMS = {program.name: program for program in _SHAPES + _LIBRARIES}
