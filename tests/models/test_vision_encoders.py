"""Vision encoders in isolation, against outputs recorded from transformers."""

import functools
import math

import numpy as np
import pytest
from PIL import Image
from support import tiny_vision
from support.tiny_vision import IMAGES, MODELS, PIXEL_STEP, load_reference, make_image
from support.vision_runner import VisionRunner, compute_relative_error

from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.models import LoRAWeights, build_vision_encoder


@pytest.fixture(scope="module")
def get_runner(tmp_path_factory):
    return functools.cache(lambda name: VisionRunner(tiny_vision.write_hf_model(name, tmp_path_factory.mktemp(name))))


def assemble_pixels(processed):
    """Reassemble the encoder's input patches as [tiles, 3, height, width]."""
    tiles = []
    for patches, *layout in processed.iter_encoder_inputs():
        edge = math.isqrt(patches.shape[1] // 3)
        y, x = layout[1] if layout else np.divmod(np.arange(len(patches)), math.isqrt(len(patches)))
        grid = np.zeros((y.max() + 1, x.max() + 1, 3, edge, edge), np.float32)
        grid[y, x] = patches.reshape(-1, 3, edge, edge)
        tiles.append(grid.transpose(2, 0, 3, 1, 4).reshape(3, len(grid) * edge, -1))
    return np.array(tiles)


def assert_pixels_match(processed, expected):
    np.testing.assert_allclose(assemble_pixels(processed).ravel()[::PIXEL_STEP], expected, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_pixels_and_embeddings_match_transformers(name, get_runner):
    processed_images = [get_runner(name).process_image(image) for image in IMAGES]
    for index, processed in enumerate(processed_images):
        assert_pixels_match(processed, load_reference(name)[f"pixels{index}"])
    embeddings = np.concatenate([get_runner(name).encode_image(processed) for processed in processed_images])
    np.testing.assert_allclose(embeddings[:, ::5], load_reference(name)["images/embeddings"], atol=5e-5)


@pytest.mark.parametrize("name", MODELS)
def test_resized_shapes_match_transformers(name, get_runner):
    shapes = [assemble_pixels(get_runner(name).process_image(make_image(*size))).shape for size in tiny_vision.SIZES]
    np.testing.assert_array_equal(shapes, load_reference(name)["shapes"])


def test_smolvlm_tile_reduction_matches_transformers(get_runner, tmp_path):
    assert_pixels_match(
        get_runner("smolvlm").process_image(IMAGES[0], max_tokens=100), load_reference("smolvlm")["pixels-smaller"]
    )
    untiled_runner = VisionRunner(
        tiny_vision.write_hf_model("smolvlm", tmp_path, processor={"do_image_splitting": False})
    )
    assert_pixels_match(untiled_runner.process_image(IMAGES[0]), load_reference("smolvlm")["pixels-whole"])


class SizeOnlyFrame:
    """A frame without pixels, which `process_frames` must not read."""

    def __init__(self, *size):
        self.size = size


@pytest.mark.parametrize("name", MODELS)
def test_process_frames_respects_max_tokens(name, get_runner):
    rng = np.random.default_rng(0)
    min_tokens = 1 if name.startswith("qwen") else 16
    for *size, max_tokens in (
        np.exp(rng.uniform([0, 0, np.log(min_tokens + 0.5)], [13, 13, 5], (300, 3))).astype(int).tolist()
    ):
        unbounded, processed = (
            get_runner(name).process_image(SizeOnlyFrame(*size), bound) for bound in (None, max_tokens)
        )
        assert min_tokens <= processed.token_count <= max_tokens
        assert unbounded.token_count <= 1280
        if (
            unbounded.token_count <= max_tokens and max_tokens >= 40
        ):  # above the tiny Qwen's own limit, so only that applies
            assert processed.size == unbounded.size


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (9000, 2)])
@pytest.mark.parametrize("name", ["qwen2.5-vl", "smolvlm"])
def test_degenerate_image_embeddings_match_token_count(name, size, get_runner):
    processed = get_runner(name).process_image(
        Image.new("RGB", size, "red"), max_tokens=1 if size == (1, 1) and name != "smolvlm" else 64
    )
    embeddings = get_runner(name).encode_image(processed)
    assert len(embeddings) == processed.token_count
    assert np.isfinite(embeddings).all()


def test_process_frames_rejects_unsatisfiable_limits(get_runner):
    for name in ("gemma3", "smolvlm"):
        with pytest.raises(InputError, match="An image takes at least 16 tokens in this model, but the limit is 15"):
            get_runner(name).process_image(IMAGES[0], max_tokens=15)
    with pytest.raises(InputError, match="A video of 5 frames takes at least 3 tokens"):
        get_runner("qwen2-vl").encoder.process_frames(tiny_vision.VIDEO, 2.0, 2)
    with pytest.raises(InputError, match="this video is too long"):
        get_runner("qwen2.5-vl").encoder.process_frames(tiny_vision.VIDEO, 1e-12, None)


def test_video_frames_of_mixed_sizes_share_max_tokens(get_runner):
    processed = get_runner("qwen2-vl").encoder.process_frames([IMAGES[0], IMAGES[1], IMAGES[0]], 2.0, 13)
    assert (processed.size, processed.token_count, processed.positions.shape) == ((56, 56), 8, (3, 8))
    assert [[array.shape for array in values[:2]] for values in processed.iter_encoder_inputs()] == [
        [(16, 588)] * 2
    ] * 2


def test_working_memory_is_linear_in_patch_count(tmp_path):
    runner = VisionRunner(tiny_vision.write_hf_model("qwen2.5-vl", tmp_path, processor={"max_pixels": 1 << 24}))
    processed_images = [runner.process_image(Image.new("RGB", (edge, edge))) for edge in (448, 896)]
    small, large = (
        runner.compile_program(next(processed.iter_encoder_inputs())).compiled.nbytes for processed in processed_images
    )
    assert processed_images[1].token_count == 4 * processed_images[0].token_count
    assert large <= 4.1 * small


@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_quantized_encoder_pads_ffn_and_bounds_error(name, get_runner, tmp_path):
    processed = get_runner(name).process_image(IMAGES[1])
    model = tiny_vision.write_gguf_and_mmproj(name, tmp_path, "Q8_0")
    at_load = VisionRunner(get_runner(name).projector.path, quant="Q8_0", exact=False)
    stored = VisionRunner(model, exact=False)
    assert stored.projector.tensors["v.blk.0.ffn_down.weight"].type.name == "F16"
    for quantized in (at_load, stored):
        assert quantized.weights.load_matrix("v.blk.0.ffn_down.weight", 96, 0).data.layout.type.name == "Q8_0"
        assert (
            1e-3
            < compute_relative_error(quantized.encode_image(processed), get_runner(name).encode_image(processed))
            < 0.06
        )


@pytest.mark.parametrize(("name", "quant"), [("qwen2.5-vl", None), ("gemma3", "Q8_0")])
def test_encoder_lora_gradients_match_finite_differences(name, quant, get_runner):
    exact_runner = get_runner(name)
    rng = np.random.default_rng(0)
    gradient_runner = VisionRunner(exact_runner.projector.path, quant=quant, exact=False) if quant else exact_runner
    inputs = [T.array(array) for array in next(exact_runner.process_image(IMAGES[1]).iter_encoder_inputs())]
    last_matrix = "mm.input_projection.weight" if name == "gemma3" else "mm.2.weight"
    shapes = {
        key: exact_runner.projector.tensors[key].shape
        for key in ("v.blk.0.attn_k.weight", "v.blk.0.ffn_up.weight", "v.blk.1.ffn_down.weight", last_matrix)
    }
    start, direction = (
        {key: [rng.normal(0, 0.1, (2, n)).astype("f4") for n in shape[::-1]] for key, shape in shapes.items()}
        for _ in range(2)
    )

    def compute_loss(adapters, runner=exact_runner):
        weights = LoRAWeights(runner.weights, {key: tuple(pair) for key, pair in adapters.items()})
        return T.sin(build_vision_encoder(exact_runner.projector, weights, exact_runner.text_config)(*inputs)).sum()

    def perturb_adapters(step):
        return {k: [T.array(x + step * d) for x, d in zip(start[k], direction[k], strict=True)] for k in shapes}

    gradients = T.grad(lambda adapters: compute_loss(adapters, gradient_runner))(perturb_adapters(0))
    directional_derivative = sum(
        (g * d).sum() for key in shapes for g, d in zip(gradients[key], direction[key], strict=True)
    )
    (actual,) = T.Program(gradient_runner.backend, [], [directional_derivative])()
    assert actual == pytest.approx(
        (compute_loss(perturb_adapters(0.01)) - compute_loss(perturb_adapters(-0.01))).numpy() / 0.02,
        rel=0.05 if quant else 0.01,
    )
