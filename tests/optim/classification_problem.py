"""A small classification problem for the optimizer tests."""

import numpy as np

from ropewalk import nn, optim
from ropewalk import tensor as T


def make_classifier(seed=0, dtype=np.float32):
    nn.seed(seed)
    return nn.Sequential(nn.Linear(5, 7, dtype=dtype), T.tanh, nn.Linear(7, 3, dtype=dtype))


def make_points(count=23):
    """Return features and class labels in NumPy's default dtypes."""
    x = np.random.default_rng(1).normal(size=(count, 5))
    return x, x[:, :3].argmax(1)


def make_trainer(static=True, optimizer=None, model=None, **options):
    optimizer = optimizer or optim.AdamW(lr=0.05)
    return optim.Trainer(model or make_classifier(), "cross_entropy", optimizer, static=static, **options)


def flatten_parameters(model):
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters().values()])


def get_parameter_bytes(model):
    return flatten_parameters(model).tobytes()
