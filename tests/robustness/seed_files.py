"""Valid seed files of each type that ropewalk reads, including their optional keys.

Each writer creates its files in `directory` and returns the operations that read them. The fuzzer does not mutate
files in `scratch_directory`.
"""

import json
import os
import shutil
from contextlib import suppress
from functools import partial

import numpy as np
from support import adapters, finetuning, ollama_store, tiny_bert, tiny_models, tiny_vision
from support.architectures import get_cases

import ropewalk
from ropewalk import nn, optim
from ropewalk.cli.stores import list_models, show
from ropewalk.text.tokenizer.sentencepiece import serialize_pieces

TEXT = "The rope, 1234 and  café 🦙\n<s>"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
IMAGE_CHAT = [{"role": "user", "content": [{"type": "image", "image": tiny_vision.make_image(70, 50)}]}]
TRAINING_OPTIONS = {
    "data": finetuning.CHATS[:1],
    "steps": 2,
    "rank": 2,
    "targets": "down",
    "threads": 1,
    "on_note": len,
}

_PIECES = ["<unk>", "<s>", "</s>", "<start_of_turn>", "<end_of_turn>", *(f"<0x{byte:02X}>" for byte in range(256))]
_PIECES += [*"▁Theropand,", "▁r", "op", "▁rop", "an", "and", "he", "The"]
_TOKEN_TYPES = np.array([2, 3, 3, 3, 3] + [6] * 256 + [1] * (len(_PIECES) - 261))
_SCORES = -np.arange(len(_PIECES), dtype=np.float32)


def run_inference(source, chat=CHAT, **options):
    with ropewalk.load(source, threads=1, **options) as model:
        assert np.isfinite(model.logits([3, 9, 200, 17])).all()
        model.detokenize(model.tokenize(TEXT)).encode()
        model.chat(chat, max_tokens=3, seed=0).text.encode()
        model.generate(TEXT, max_tokens=2, regex="[a-z]+", logprobs=2).text.encode()


def run_embedding(source):
    with ropewalk.load(source, threads=1) as model:
        assert np.isfinite(model.embed([TEXT, "a"])).all()


def _build_model_operations(source, scratch_directory, run=run_inference):
    return [
        partial(run, source),
        partial(show.callback, str(source), None, False),
        partial(ropewalk.convert, source, scratch_directory / "converted.gguf"),
        partial(ropewalk.convert, source, scratch_directory / "converted.gguf", quant="Q4_0"),
    ]


def _add_to_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def _prefix_keys(prefix, **keys):
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def write_llama_gguf(directory, scratch_directory):
    keys = {
        **_prefix_keys("general", alignment=32, file_type=7, name="Tiny", type="model"),
        **_prefix_keys(
            "general.sampling", temp=0.7, top_k=20, top_p=0.9, min_p=0.1, penalty_repeat=1.1, penalty_last_n=8
        ),
        **_prefix_keys("tokenizer.ggml", eos_token_ids=[0, 3], eot_token_id=3, add_eos_token=False),
        **_prefix_keys("llama", expert_count=0, pooling_type=0, embedding_max_length=512),
        "llama.rope.dimension_count": 24,
        "llama.attention.scale": 0.2,
        "llama.attention.causal": True,
        "tokenizer.chat_template": finetuning.TEMPLATE,
    }
    path = tiny_models.write_gguf("llama3", directory / "model.gguf", "Q8_0", keys)
    return [
        *_build_model_operations(path, scratch_directory),
        partial(ropewalk.train, path, out=scratch_directory / "adapter.gguf", **TRAINING_OPTIONS),
    ]


def write_gemma_gguf(directory, scratch_directory):
    """Covers SentencePiece, sliding windows and YaRN."""
    vocabulary = {"tokens": _PIECES, "token_type": _TOKEN_TYPES, "scores": _SCORES, "merges": None, "eos_token_id": 2}
    keys = _prefix_keys("tokenizer.ggml", model="llama", add_space_prefix=True, add_bos_token=True, **vocabulary)
    keys |= {"gemma3.final_logit_softcapping": 30.0, "gemma3.rope.scaling.yarn_ext_factor": 1.0}
    return _build_model_operations(
        tiny_models.write_gguf("gemma3-yarn", directory / "model.gguf", "Q4_0", keys), scratch_directory
    )


def write_split_gguf(directory, scratch_directory):
    return _build_model_operations(
        tiny_models.write_gguf("qwen2", directory / "model.gguf", "F16", split_max_tensors=10), scratch_directory
    )[:3]


def write_bert_gguf(architecture, directory, scratch_directory):
    return _build_model_operations(
        tiny_bert.write_gguf(directory / "model.gguf", architecture), scratch_directory, run_embedding
    )


def write_projector(name, directory, scratch_directory):
    keys = {"window_size": 112, "spatial_merge_size": 2, "tokens_per_second": 2.0} if "qwen" in name else {}
    keys = _prefix_keys("clip.vision", image_resize_algo="bicubic", **keys)
    mmproj = tiny_vision.write_mmproj(name, directory / "mmproj.gguf", "Q8_0", keys)
    model = tiny_vision.write_gguf(name, scratch_directory / "model.gguf", "Q8_0")
    return [
        partial(run_inference, model, IMAGE_CHAT, mmproj=mmproj),
        partial(ropewalk.convert, model, scratch_directory / "converted.gguf", mmproj=mmproj),
    ]


def write_embedded_vision_gguf(name, directory, scratch_directory):
    return _build_model_operations(
        tiny_vision.write_ollama(name, directory / "model.gguf"),
        scratch_directory,
        partial(run_inference, chat=IMAGE_CHAT),
    )[:3]


def write_sharded_hf(directory, scratch_directory):
    tiny_models.write_hf_model("llama3", directory, shards=2)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "do_sample": True}
    _add_to_json(directory / "generation_config.json", eos_token_id=[0, 3], **sampling)
    _add_to_json(
        directory / "tokenizer_config.json", chat_template=[{"name": "default", "template": finetuning.TEMPLATE}]
    )
    split = {"type": "Split", "pattern": {"Regex": r"\p{N}"}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    _add_to_json(
        directory / "tokenizer.json",
        normalizer={"type": "Replace", "pattern": {"String": "\f\f\f"}, "content": "\n"},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, byte_level]},
        post_processor={"type": "TemplateProcessing", "single": single},
    )
    return _build_model_operations(directory, scratch_directory)


def write_architecture_case(name, as_gguf, directory, scratch_directory):
    source = get_cases()[name].write_hf_model(scratch_directory / "source" if as_gguf else directory)
    if as_gguf:
        source = ropewalk.convert(source, directory / "model.gguf", quant="Q8_0")
    return _build_model_operations(source, scratch_directory)


def write_sentencepiece_hf(directory, scratch_directory):
    (tiny_models.write_hf_model("gemma3-yarn", directory) / "tokenizer.json").unlink()
    (directory / "tokenizer.model").write_bytes(
        serialize_pieces(_PIECES, _SCORES, _TOKEN_TYPES) + bytes.fromhex("12021802")
    )
    added = {str(len(_PIECES)): {"content": "<tag>", "special": False}}
    _add_to_json(directory / "tokenizer_config.json", eos_token="</s>", added_tokens_decoder=added)
    _add_to_json(directory / "added_tokens.json", **{"<other>": len(_PIECES) + 1})
    (directory / "chat_template.jinja").write_text(finetuning.TEMPLATE)
    return _build_model_operations(directory, scratch_directory)


def write_bert_hf(directory, scratch_directory):
    return _build_model_operations(tiny_bert.write_hf_model("bert/mean", directory), scratch_directory, run_embedding)


def write_vision_hf(name, directory, scratch_directory):
    return _build_model_operations(
        tiny_vision.write_hf_model(name, directory), scratch_directory, partial(run_inference, chat=IMAGE_CHAT)
    )[:3]


def _build_adapter_operations(write, scratch_directory):
    model = tiny_models.write_gguf(
        "llama3", scratch_directory / "model.gguf", "Q8_0", {"tokenizer.chat_template": finetuning.TEMPLATE}
    )
    adapter = write(model)
    return [
        partial(run_inference, model, lora=adapter),
        partial(ropewalk.fuse, model, adapter, scratch_directory / "fused.gguf"),
    ]


def write_gguf_adapter(directory, scratch_directory):
    return _build_adapter_operations(
        lambda model: ollama_store.write_random_adapter(model, directory / "adapter.gguf"), scratch_directory
    )


def write_peft_adapter(directory, scratch_directory):
    pairs = adapters.make_random_lora_pairs("llama3", modules="0.self_attn.q_proj")
    options = {"alpha_pattern": {"q_proj": 4.0}, "use_rslora": True, "bias": "none", "init_lora_weights": True}
    return _build_adapter_operations(
        lambda _: adapters.write_peft(directory / "adapter", pairs, **options), scratch_directory
    )


def write_training_checkpoint(directory, scratch_directory):
    model = tiny_models.write_gguf(
        "llama3", scratch_directory / "model.gguf", "Q8_0", {"tokenizer.chat_template": finetuning.TEMPLATE}
    )
    train = partial(ropewalk.train, model, out=scratch_directory / "adapter.gguf", **TRAINING_OPTIONS)

    def interrupt_training(training):
        if training.losses:
            raise KeyboardInterrupt

    def resume_training():
        shutil.copytree(directory, scratch_directory, dirs_exist_ok=True)
        assert np.isfinite(train(resume=True).losses).all()

    with suppress(KeyboardInterrupt):
        train(on_step=interrupt_training)
    shutil.move(scratch_directory / "adapter.gguf.checkpoint", directory)
    return [resume_training]


def write_optimizer_state(directory, scratch_directory):
    def make_trainer():
        return optim.Trainer(nn.Linear(4, 3), "cross_entropy", optim.AdamW(lr=0.05), accumulate=2)

    data = optim.Dataset(tiny_models.generate_uniform("points", 8, 4), np.arange(8) % 3)
    stopped = make_trainer()
    options = {"epochs": 3, "batch_size": 2, "val_split": 0.25}
    stopped.fit(data, on_batch=lambda report: report.epoch == 2 and report.done == 4 and stopped.stop(), **options)
    stopped.save(directory / "state")

    def resume_training():
        resumed = make_trainer().load(directory / "state")
        str(resumed.fit(data, **options))
        assert np.isfinite(resumed.model.weight.numpy()).all()
        resumed.save(scratch_directory / "state")

    return [resume_training]


def write_ollama_store(directory, scratch_directory):
    """A blob with the wrong size is always rejected, so the manifest is regenerated unless it is itself mutated."""
    model = tiny_models.write_gguf(
        "llama3", scratch_directory / "model.gguf", "Q8_0", {"tokenizer.chat_template": finetuning.TEMPLATE}
    )
    options = {"temperature": 0.5, "top_k": 5, "seed": 1, "num_ctx": 256, "num_predict": 4, "stop": ["end"]}
    texts = {"params": json.dumps(options), "messages": json.dumps(CHAT[1:]), "system": "Be very, very brief."}
    for layer_type, text in texts.items():
        (directory / layer_type).write_text(text)
    store = scratch_directory / "store"
    seed_manifest = shutil.copy(
        ollama_store.add_model(store, "tiny/latest", model=model, **texts), directory / "manifest"
    )
    original_manifest = seed_manifest.read_bytes()

    def run_with_store(operation):
        os.environ["OLLAMA_MODELS"] = str(store)
        layers = {layer_type: directory / layer_type for layer_type in texts if (directory / layer_type).exists()}
        manifest = ollama_store.add_model(store, "tiny/latest", model=model, **layers)
        if seed_manifest.exists() and seed_manifest.read_bytes() != original_manifest:
            shutil.copy(seed_manifest, manifest)
        operation()

    def chat_with_defaults():
        with ropewalk.load("tiny", threads=1) as loaded:
            loaded.chat(CHAT[1:]).text.encode()

    operations = chat_with_defaults, partial(show.callback, "tiny", None, False), list_models.callback
    return [partial(run_with_store, operation) for operation in operations]


SEED_WRITERS = {
    "llama": write_llama_gguf,
    "gemma": write_gemma_gguf,
    "split": write_split_gguf,
    **{name: partial(write_bert_gguf, name) for name in ("bert", "nomic-bert")},
    **{f"{name}-projector": partial(write_projector, name) for name in ("qwen2.5-vl", "smolvlm", "gemma3")},
    **{f"{name}-embedded-vision": partial(write_embedded_vision_gguf, name) for name in ("qwen2.5-vl", "gemma3")},
    "sharded-hf": write_sharded_hf,
    **{name: partial(write_architecture_case, name, True) for name in ("qwen3next", "qwen4_moe")},
    "qwen4_moe-hf": partial(write_architecture_case, "qwen4_moe", False),
    "sentencepiece-hf": write_sentencepiece_hf,
    "bert-hf": write_bert_hf,
    **{f"{name}-hf": partial(write_vision_hf, name) for name in ("qwen2-vl", "smolvlm")},
    "gguf-adapter": write_gguf_adapter,
    "peft-adapter": write_peft_adapter,
    "checkpoint": write_training_checkpoint,
    "optimizer": write_optimizer_state,
    "ollama": write_ollama_store,
}
