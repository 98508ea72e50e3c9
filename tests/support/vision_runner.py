"""Runs a model's vision encoder without its text model."""

import numpy as np

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.models import CheckpointWeights, ModelConfig, build_vision_encoder, open_checkpoint, open_projector


class VisionRunner:
    def __init__(self, source, mmproj=None, quant=None, exact=True):
        self.backend = open_backend(exact=exact)
        model = open_checkpoint(source)
        self.projector = open_projector(model, mmproj)
        self.text_config = ModelConfig(model)
        self.weights = CheckpointWeights(self.projector, self.backend, quant)
        self.encoder = build_vision_encoder(self.projector, self.weights, self.text_config)
        self.weights.validate_all_used()

    def process_image(self, image, max_tokens=None):
        return self.encoder.process_frames([image], None, max_tokens)

    def compile_program(self, values):
        inputs = [T.placeholder(array.shape, array.dtype) for array in values]
        return T.Program(self.backend, inputs, [self.encoder(*inputs)])

    def encode_image(self, processed):
        encoder_inputs = list(processed.iter_encoder_inputs())
        program = self.compile_program(encoder_inputs[0])
        return np.concatenate([program(*values)[0].copy() for values in encoder_inputs])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
