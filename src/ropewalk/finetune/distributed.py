"""Data-parallel training: the packs of a step run on a cluster's workers, and their gradients are summed here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ropewalk.backends.interface import Buffer
from ropewalk.cluster.connection import Cluster, connect_cluster
from ropewalk.engine.load_config import LoadConfig
from ropewalk.engine.loader import ModelLoader
from ropewalk.finetune.losses import LossTask
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.parameters import FloatArray
from ropewalk.finetune.step import TaskExecutor

type ModelBuilder = Callable[[ModelLoader], TrainableModel]


@contextmanager
def open_cluster_executor(
    address: str, workers: int | None, load_config: LoadConfig, build_model: ModelBuilder, model: TrainableModel
) -> Iterator[TaskExecutor]:
    """Yield an executor whose workers each hold `build_model(loader)`. Packs with images run here, on `model`."""
    with connect_cluster(address, workers) as cluster:
        from ropewalk.cluster.files import SharedFiles
        from ropewalk.cluster.worker_pool import open_worker_pool

        files = SharedFiles([load_config.source], [load_config.mmproj])
        with open_worker_pool(cluster, partial(_create_worker, load_config, build_model, files, cluster)) as pool:

            def execute_tasks(parameters: FloatArray, tasks: Sequence[LossTask]) -> Iterator[tuple[FloatArray, Buffer]]:
                results = pool.map_items(
                    _compute_gradient, [task for task in tasks if not task.pack.images], parameters
                )
                for task in tasks:
                    yield model.compute_gradient(parameters, task) if task.pack.images else next(results)

            yield execute_tasks


def _create_worker(config: LoadConfig, build_model: ModelBuilder, files: Any, cluster: Cluster) -> TrainableModel:
    source = files.fetch_source(config.source)
    threads = cluster.get_thread_count(config.threads)
    return build_model(
        replace(config, source=source, mmproj=files.fetch_source(config.mmproj), threads=threads).create_loader()
    )


def _compute_gradient(model: TrainableModel, parameters: FloatArray, task: LossTask) -> tuple[FloatArray, FloatArray]:
    metrics, gradient = model.compute_gradient(parameters, task)
    return metrics, np.asarray(gradient)
