"""Tiny random embedding models and rerankers, as sentence-transformers directories.

scripts/record_retrieval.py records the shapes of their tensors from transformers, and their outputs.
"""

import io
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from ropewalk.text.tokenizer.sentencepiece import read_protobuf_fields
from support import tiny_bert, tiny_models
from support.tiny_bert import write_json

REFERENCES = Path(__file__).parents[1] / "references" / "retrieval.npz"
MAX_LENGTH = 300  # over two KV pages, and over twice MPNet's longest distance
QUERY = "the play 12"
TEXTS = ["a", " The  cat's\tplaying, 日 é ", "play 12 " * 40, "a, b9 the. " * 90]
# These avoid WordPiece's unknown token, whose id is that of MPNet's padding and so takes no position.
PROMPTS = {"query": "q, ", "passage": "the text, ", "cluster": "c "}
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _SIZES | {"vocab_size": tiny_models.VOCAB_SIZE, "max_position_embeddings": 302, "pad_token_id": 1}
_XLM_ROBERTA = _ENCODER | {"model_type": "xlm-roberta", "type_vocab_size": 1}
_MODERN_BERT = _ENCODER | {"model_type": "modernbert", "num_hidden_layers": 4, "local_attention": 20}
_MODERN_BERT |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content | trim }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
_USES_TEMPLATE = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}


def _build_modalities(output_name):
    entry = {"method": "forward", "method_output_name": output_name}
    return {"modality_config": {"text": entry, "message": entry | {"format": "flat"}}}


def _build_dense(input_size, output_size, activation, **options):
    config = {"in_features": input_size, "out_features": output_size, "bias": activation != "linear.Identity"}
    return "Dense", config | {"activation_function": f"torch.nn.modules.{activation}"} | options


def _build_pooling(mode, **options):
    return "Pooling", {"embedding_dimension": 96, "pooling_mode": mode} | options


class RetrievalCase(NamedTuple):
    class_name: str  # of transformers
    config: dict
    tokenizer: str
    modules: tuple = ()  # (type, config) of those after the Transformer
    settings: dict | None = None  # config_sentence_transformers.json
    transformer: dict | None = None  # sentence_bert_config.json


EMBEDDERS = {
    "xlm-roberta": RetrievalCase(
        "XLMRobertaModel",
        _XLM_ROBERTA,
        "unigram",
        (_build_pooling("cls"), _build_dense(96, 40, "activation.Tanh")),
        {"prompts": PROMPTS, "default_prompt_name": "cluster"},
    ),
    "roberta": RetrievalCase("RobertaForMaskedLM", _XLM_ROBERTA | {"model_type": "roberta"}, "roberta"),
    "mpnet": RetrievalCase(
        "MPNetModel",
        _ENCODER | {"model_type": "mpnet"},
        "wordpiece",
        (_build_pooling("mean", include_prompt=False),),
        {"prompts": PROMPTS, "truncate_dim": 50},
    ),
    "modernbert": RetrievalCase("ModernBertForMaskedLM", _MODERN_BERT | {"hidden_activation": "silu"}, "bpe"),
    "embeddinggemma": RetrievalCase(
        "Gemma3TextModel",
        _DECODER
        | {"model_type": "gemma3_text", "use_bidirectional_attention": True, "sliding_window": 12}
        | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        "bpe",
        (_build_pooling("mean"), _build_dense(96, 128, "linear.Identity"), _build_dense(128, 96, "linear.Identity")),
        {"prompts": PROMPTS},
    ),
    "chat-template": RetrievalCase(
        "Qwen3Model",
        _DECODER | {"model_type": "qwen3"},
        "chat",
        (_build_pooling("lasttoken"),),
        {"prompts": PROMPTS},
        _build_modalities("last_hidden_state") | _USES_TEMPLATE | {"module_output_name": "token_embeddings"},
    ),
}
RERANKERS = {
    "bert-reranker": RetrievalCase(
        "BertForSequenceClassification", _ENCODER | _ONE_LABEL | {"model_type": "bert"}, "wordpiece"
    ),
    "xlm-roberta-reranker": RetrievalCase("XLMRobertaForSequenceClassification", _XLM_ROBERTA | _ONE_LABEL, "unigram"),
    "modernbert-reranker": RetrievalCase(
        "ModernBertForSequenceClassification", _MODERN_BERT | _ONE_LABEL | {"classifier_pooling": "mean"}, "bpe"
    ),
    "dense-reranker": RetrievalCase(
        "ModernBertModel",
        _MODERN_BERT,
        "bpe",
        (
            _build_pooling("cls"),
            _build_dense(96, 96, "activation.GELU"),
            ("LayerNorm", {"dimension": 96}),
            _build_dense(96, 1, "linear.Identity", module_output_name="scores"),
        ),
        {"model_type": "CrossEncoder"},
    ),
    "qwen3-reranker": RetrievalCase(
        "Qwen3ForCausalLM",
        _DECODER | {"model_type": "qwen3"},
        "chat",
        (("LogitScore", {"true_token_id": 70, "false_token_id": 90}),),
        {"model_type": "CrossEncoder", "prompts": {"query": "Find it."}, "default_prompt_name": "query"},
        _build_modalities("logits")
        | _USES_TEMPLATE
        | {"transformer_task": "text-generation", "module_output_name": "causal_logits"},
    ),
}
CASES = EMBEDDERS | RERANKERS


@cache
def load_references():
    with np.load(REFERENCES) as recorded:
        return dict(recorded)


def write_model(name, path, shapes=None):
    """Write the case `name`. `shapes` has the shape of each tensor, and defaults to the recorded ones."""
    case = CASES[name]
    write_json(path / "config.json", case.config | {"architectures": [case.class_name]})
    _write_weights(path, shapes or json.loads(load_references()[f"{name}/shapes"].item()))
    _write_tokenizer(path, case.tokenizer)
    if not case.modules:
        return path
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (type_name, config) in enumerate(case.modules, 1):
        package = "cross_encoder.modules" if type_name == "LogitScore" else "models"
        directory = path / f"{index}_{type_name}"
        type_path = f"sentence_transformers.{package}.{type_name}"
        entries.append({"idx": index, "name": str(index), "path": directory.name, "type": type_path})
        write_json(directory / "config.json", config)
        if type_name == "Dense":
            bias = {"linear.bias": [config["out_features"]]} if config["bias"] else {}
            _write_weights(directory, {"linear.weight": [config["out_features"], config["in_features"]]} | bias)
        if type_name == "LayerNorm":
            _write_weights(directory, {"norm.weight": [96], "norm.bias": [96]})
    write_json(path / "modules.json", entries)
    write_json(path / "config_sentence_transformers.json", case.settings)
    write_json(path / "sentence_bert_config.json", case.transformer or {})
    return path


def _write_weights(directory, shapes):
    tensors = {}
    for name, shape in shapes.items():
        values = tiny_models.generate_uniform(name, *shape)
        if len(shape) == 1:
            tensors[name] = 0.2 * values + name.endswith("weight")
        else:
            tensors[name] = values if "relative_attention" in name else 1.5 * values / np.sqrt(shape[1])
    save_file({name: values.astype("f4") for name, values in tensors.items()}, directory / "model.safetensors")


def _write_tokenizer(path, kind):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": MAX_LENGTH}
    if kind == "wordpiece":
        (path / "vocab.txt").write_text("\n".join(tiny_bert.TOKENS) + "\n", "utf-8")
        write_json(path / "tokenizer_config.json", config | {"tokenizer_class": "BertTokenizer"})
        return
    if kind == "unigram":
        pieces = [*"▁abcehlpqtxy129,.:'日", "▁the", "▁pl", "ay", "▁play", "▁1", "12", "▁a", "the"]
        scores = [-1 - (index * 7 % 11) / 2 for index in range(len(pieces))]
        special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
        entries = [(token, 0.0) for token in special_tokens] + list(zip(pieces, scores, strict=True))
        tokenizer = Tokenizer(models.Unigram(entries, unk_id=3))
        tokenizer.normalizer = normalizers.Precompiled(_build_charsmap())
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    else:
        tiny_models.write_hf_tokenizer(path)
        special_tokens = tiny_models.CONTROL_TOKENS[:2]
        document = (path / "tokenizer.json").read_text("utf-8")
        if kind == "roberta":
            document = document.replace(special_tokens[0], "</s>")
            special_tokens = ["</s>", special_tokens[1]]
        tokenizer = Tokenizer.from_str(document)
    tokenizer.add_special_tokens(special_tokens)
    first, last = ("<s>", "</s>") if kind == "unigram" else (tiny_models.CONTROL_TOKENS[2], special_tokens[0])
    special_ids = [(token, tokenizer.token_to_id(token)) for token in (first, last)]
    if kind == "chat":
        (path / "chat_template.jinja").write_text(_TEMPLATE)
    elif kind == "bpe":
        single = f"{first} $A {last}"
        tokenizer.post_processor = processors.TemplateProcessing(single, f"{single} $B {last}", special_ids)
    else:
        tokenizer.post_processor = processors.RobertaProcessing(*special_ids[::-1], add_prefix_space=False)
    tokenizer.save(str(path / "tokenizer.json"))
    input_names = ["input_ids", "attention_mask"]
    write_json(
        path / "tokenizer_config.json", config | {"pad_token": special_tokens[1], "model_input_names": input_names}
    )


@cache
def _build_charsmap():
    """Return SentencePiece's compiled form of two normalization rules: T becomes t, and é becomes e."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rules.tsv").write_text("54\t74\nE9\t65\n")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b"]),
            model_writer=(model := io.BytesIO()),
            model_type="char",
            normalization_rule_tsv=str(Path(directory, "rules.tsv")),
            minloglevel=2,
        )
    normalizer_spec = dict(read_protobuf_fields(model.getvalue()))[3]
    return dict(read_protobuf_fields(normalizer_spec))[2]
