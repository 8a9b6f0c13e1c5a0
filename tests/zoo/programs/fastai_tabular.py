"""fastai fits a tabular learner with its own optimizer, and then with one of PyTorch's."""

import functools

import _marks
import numpy as np
import pandas as pd
import torch
from fastai.tabular.all import (
    Categorify,
    CategoryBlock,
    FillMissing,
    Normalize,
    OptimWrapper,
    TabularDataLoaders,
    accuracy,
    set_seed,
    tabular_learner,
)


def make_table():
    table = pd.DataFrame({"size": np.random.randn(160), "age": np.random.rand(160)})
    table["kind"] = np.random.randint(4, size=160)
    table["sold"] = (table["size"] + table["kind"] > 1.5).astype(int)
    table.loc[::9, "age"] = np.nan
    return table


def main():
    loaders = TabularDataLoaders.from_df(
        make_table(),
        procs=[FillMissing, Categorify, Normalize],
        cat_names=["kind"],
        cont_names=["size", "age"],
        y_names="sold",
        y_block=CategoryBlock(),
        valid_idx=list(range(32)),
        bs=16,
        num_workers=0,
    )
    learner = tabular_learner(loaders, layers=[16, 8], metrics=accuracy)
    learner.fit_one_cycle(2, 0.01)
    _marks.phase("fastai's Adam")
    learner.opt_func = functools.partial(OptimWrapper, opt=torch.optim.AdamW)
    learner.create_opt()
    learner.fit(2, 0.003)
    _marks.result("weights", learner.model.state_dict())
    _marks.phase("PyTorch's AdamW")
    _marks.result("predictions", learner.get_preds())
    _marks.phase("predicted")


set_seed(0, reproducible=True)
main()
_marks.phase("dropped")
