"""scikit-learn's grid search clones and fits a skorch classifier, and the best one is pickled."""

import pickle

import _marks
import torch
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping
from torch import nn


class Classifier(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 2), nn.Softmax(dim=-1))


def main():
    x, y = make_classification(120, 6, random_state=0)
    x = x.astype("float32")
    net = NeuralNetClassifier(
        Classifier, max_epochs=2, batch_size=32, callbacks=[GradientNormClipping(1.0)], verbose=0
    )
    grid = {"lr": [0.05, 0.2], "module__width": [4, 8]}
    search = GridSearchCV(net, grid, cv=2, error_score="raise").fit(x, y)
    _marks.result("scores", search.cv_results_["mean_test_score"])
    _marks.phase("searched")
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    _marks.result("chances", best.partial_fit(x, y).predict_proba(x))
    _marks.phase("fitted further")


torch.manual_seed(0)
main()
_marks.phase("dropped")
