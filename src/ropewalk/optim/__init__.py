"""Datasets, losses, optimizers and the training loop."""

from ropewalk.errors import NonFiniteError
from ropewalk.optim.dataset import Dataset
from ropewalk.optim.losses import Loss, cross_entropy
from ropewalk.optim.metrics import Epoch, History, Result, Score
from ropewalk.optim.optimizers import SGD, AdamW, Optimizer
from ropewalk.optim.schedules import Schedule, cosine, exponential, linear, warmup
from ropewalk.optim.trainer import Report, Trainer, fit

# fmt: off
__all__ = [
    "SGD", "AdamW", "Dataset", "Epoch", "History", "Loss", "NonFiniteError", "Optimizer", "Report", "Result",
    "Schedule", "Score", "Trainer", "cosine", "cross_entropy", "exponential", "fit", "linear", "warmup",
]
# fmt: on
