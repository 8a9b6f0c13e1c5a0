"""Keras on PyTorch fits a recurrent model from a DataLoader, then with a train_step of its own."""

import os

import _marks
import torch
from torch.utils.data import DataLoader, TensorDataset

os.environ["KERAS_BACKEND"] = "torch"

import keras


class Forecaster(keras.Model):
    def __init__(self):
        super().__init__()
        self.memory, self.head = keras.layers.GRU(6), keras.layers.Dense(1)

    def call(self, series):
        return self.head(self.memory(series))


class ForecasterWithOwnStep(Forecaster):
    def train_step(self, data):
        self.zero_grad()
        loss = (self(data[0]) - data[1]).abs().mean()
        loss.backward()
        self.descent.step()
        return {"loss": loss.detach()}


def fit(model, loader):
    _marks.result("history", model.fit(loader, epochs=2, shuffle=False, verbose=0).history)
    _marks.result("weights", model.get_weights())
    _marks.phase(type(model).__name__)


def main():
    series = torch.randn(32, 4, 2)
    loader = DataLoader(TensorDataset(series, series[:, -1, :1]), batch_size=8, shuffle=True)
    model = Forecaster()
    model.compile("rmsprop", "huber", metrics=["mae"])
    fit(model, loader)
    model = ForecasterWithOwnStep()
    model(series)
    model.descent = torch.optim.SGD(model.parameters(), 0.01)
    model.compile(optimizer=None)
    fit(model, loader)


keras.utils.set_random_seed(0)
main()
keras.backend.clear_session()
_marks.phase("dropped")
