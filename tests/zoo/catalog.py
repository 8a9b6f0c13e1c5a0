"""The programs, and what the harness must know about each."""

import dataclasses
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "programs"
NOTHING_TO_WATCH = "--watch found nothing to watch"
NO_OP_TO_CHECK = "--ops checked nothing"
HIDDEN_MODULES = "the watch cannot see inside the model's modules"


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    libraries: tuple[str, ...] = ("torch",)  # Their names on PyPI.
    is_compiled: bool = False  # It runs torch.compile or tf.function, which --ops turns off.
    true_notices: tuple[str, ...] = ()  # How the warnings of summaryd that are true of it start.
    folder: Path = FOLDER

    @property
    def path(self):
        return self.folder / f"{self.name}.py"


# These vary the shape of a job, and need only what `./dev test` installs.
_SHAPES = [
    Program("actor_threads"),
    Program("autocast_and_checkpoints"),
    Program("compiled_model", is_compiled=True),
    Program("compiled_step", is_compiled=True, true_notices=(HIDDEN_MODULES,)),
    Program("gan"),
    Program("interrupted_fit", ("keras", "jax"), true_notices=(NO_OP_TO_CHECK,)),
    Program("lbfgs"),
    Program("long_evaluation"),
    Program("odd_batches"),
    Program("optimizer_each_round"),
    Program("optimizer_per_parameter"),
    Program("preview_then_validation"),
    Program("replaced_parameters"),
    Program("resized_storages"),
    Program("rollouts"),
    Program("sweep"),
    Program("training_threads"),
    Program("warning_lines"),
]
_LIBRARIES = [
    Program("accelerate_accumulation", ("accelerate",)),
    Program("deepxde_poisson", ("deepxde",)),
    Program("diffusers_ddpm", ("diffusers",)),
    Program("fabric_language_model", ("lightning",)),
    Program("fastai_tabular", ("fastai",)),
    Program("flax_classifier", ("flax",), true_notices=(NOTHING_TO_WATCH, NO_OP_TO_CHECK)),
    Program("geometric_graphs", ("torch-geometric",)),
    # GPyTorch's modules call `forward` themselves, and so run no hooks.
    Program("gpytorch_regression", ("gpytorch",), true_notices=(HIDDEN_MODULES,)),
    Program("keras_on_jax", ("keras", "jax"), true_notices=(NO_OP_TO_CHECK,)),
    Program("keras_on_tensorflow", ("keras", "tensorflow-cpu"), is_compiled=True),
    Program("keras_on_torch", ("keras", "torch")),
    Program("lightning_autoencoder", ("lightning",)),
    Program("pyro_regression", ("pyro-ppl",)),
    Program("sb3_agents", ("stable-baselines3",)),
    Program("sentence_pairs", ("sentence-transformers",)),
    Program("skorch_grid_search", ("skorch",)),
    Program("timm_optimizers", ("timm",)),
    Program("transformers_trainer", ("transformers",)),
    Program("trl_lora", ("trl", "peft")),
]
PROGRAMS = {program.name: program for program in _SHAPES + _LIBRARIES}
