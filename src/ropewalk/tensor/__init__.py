"""Lazy arrays with automatic differentiation. Ops validate shapes and add graph nodes; `.numpy()` evaluates them."""

# ruff: noqa: F403  Each module's `__all__` lists its public names, so an op is added in one file.
from ropewalk.backends.graph import SymbolicDim as SymbolicDim
from ropewalk.backends.interface import Backend as Backend
from ropewalk.tensor.activations import *
from ropewalk.tensor.arithmetic import *
from ropewalk.tensor.autodiff import *
from ropewalk.tensor.core import *
from ropewalk.tensor.dense_attention import *
from ropewalk.tensor.evaluation import *
from ropewalk.tensor.experts import *
from ropewalk.tensor.indexing import *
from ropewalk.tensor.inspection import *
from ropewalk.tensor.linear_algebra import *
from ropewalk.tensor.norms import *
from ropewalk.tensor.ordering import *
from ropewalk.tensor.paged_attention import *
from ropewalk.tensor.pooling import *
from ropewalk.tensor.program import *
from ropewalk.tensor.random_masks import *
from ropewalk.tensor.recurrent import *
from ropewalk.tensor.reductions import *
from ropewalk.tensor.rotary import *
from ropewalk.tensor.sparse_attention import *
from ropewalk.tensor.trees import *
from ropewalk.tensor.views import *
