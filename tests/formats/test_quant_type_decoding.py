import gguf
import numpy as np
import pytest
from support.ggml_types import GGML_TYPES, dequantize

from ropewalk.formats.quant_types import TYPES


@pytest.mark.parametrize("name", TYPES)
def test_decode_matches_reference_on_random_bytes(name):
    element_type = TYPES[name]
    reference_type = GGML_TYPES[name]
    assert (element_type.ggml_id, element_type.block_size, element_type.block_bytes) == (
        reference_type.value,
        *gguf.GGML_QUANT_SIZES[reference_type],
    )

    data = np.random.default_rng(0).integers(0, 256, (3, 17, element_type.get_row_bytes(768)), np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):  # random scales include infinities and NaNs
        np.testing.assert_array_equal(element_type.decode(data), dequantize(data, name), strict=True)
