"""Training records and LoRA matrices for the tiny models, shared by the training tests and scripts/record_peft.py."""

from pathlib import Path

import numpy as np

from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.packing import pack_samples
from ropewalk.finetune.data.records import read_records
from ropewalk.finetune.data.tokenization import RecordTokenizer
from ropewalk.finetune.losses import LossTask
from ropewalk.finetune.objectives.sft import CrossEntropyLoss
from support import tiny_models

PEFT_REFERENCE_PATH = Path(__file__).parents[1] / "references" / "peft.npz"
OBJECTIVE_REFERENCE_PATH = PEFT_REFERENCE_PATH.with_name("objectives.npz")
PEFT_MODELS = ["llama", "gemma3"]  # Gemma's sliding window is 5 tokens
RANK = 3
ALPHA = 5.0
LEARNING_RATE = 3e-3
STEPS = 10
PROJECTIONS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]

TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The completions have very different lengths, so that the mean of per-example means is far from the per-token mean.
CHATS = [
    {"prompt": "Who lays the rope?", "completion": "Anna"},
    {"prompt": "Where?", "completion": "In the long shed behind the harbour, from dawn until the bell."},
    {"prompt": "How many strands are in a hawser?", "completion": "Three of them."},
]
PREFERENCES = [
    {
        "prompt": [{"role": "user", "content": chat["prompt"]}],
        "chosen": [{"role": "assistant", "content": chat["completion"]}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for chat, rejected in zip(CHATS, ["Anna never does.", "Here", "Nine."], strict=True)
]
KL_WEIGHT = 0.5
ROLLOUTS = {  # for each prompt, the reward of each completion
    "Who lays the rope?": {"Anna<|endoftext|>": 1.0, "Nobody at all<|endoftext|>": 0.0, "It is cut sh": 0.25},
    "Where?": {"Here<|endoftext|>": 0.5, "There<|endoftext|>": 0.5, "<|endoftext|>": 0.5},
}
TRIPLETS = [
    {"anchor": "a b c", "positive": "c b a d", "negative": "x y"},
    {"anchor": "the rope", "positive": "a long rope", "negative": "z"},
    {"anchor": "h", "positive": "h i j k l", "negative": "q r s"},
]


def sample_gradient(values):
    """Return about 64 evenly spaced elements, which keeps the recorded references small."""
    return np.ravel(values)[:: np.size(values) // 64 | 1]


def make_initial_parameters(model_name):
    """Return `make_initial_lora_pairs` as a parameter vector."""
    return np.concatenate(
        [matrix.ravel() for a, b in make_initial_lora_pairs(model_name).values() for matrix in (a, b.T)]
    )


def make_addition_records(count):
    return [{"prompt": f"{n} and {n % 7}?", "completion": f"That makes {n + n % 7}."} for n in range(count)]


def compute_cross_entropy(model, parameters, samples):
    """Return the summed loss of `samples` and its gradient."""
    results = [model.compute_gradient(parameters, LossTask(pack, CrossEntropyLoss())) for pack in pack_samples(samples)]
    (loss,), gradient = map(sum, zip(*results, strict=True))
    return loss, gradient


def prepare_examples(data, tokenizer, template, max_length, template_source=""):
    """Return the supervised examples of `data`, and the warnings."""
    warnings = DataWarnings()
    record_tokenizer = RecordTokenizer(tokenizer, template, template_source, max_length)
    records = read_records(data, warnings)
    examples = [example for record in records for (example,) in record_tokenizer.tokenize_record(record, warnings)]
    return examples, warnings.format_lines()


def render_record(record):
    """Return the prompt text and the target text that TEMPLATE renders for `record`."""
    prompt = f"<|im_start|>user\n{record['prompt']}<|endoftext|><|im_start|>assistant\n"
    return prompt, record["completion"] + "<|endoftext|>"


def make_initial_lora_pairs(model_name):
    """Return A [rank, inputs] and B [outputs, rank] by GGUF tensor name. B is nonzero, so that A has a gradient."""
    tensors = tiny_models.build_gguf_tensors(model_name)
    pairs = {}
    for layer in range(tiny_models.CONFIGS[model_name]["num_hidden_layers"]):
        for name in (f"blk.{layer}.{projection}.weight" for projection in PROJECTIONS):
            output_size, input_size = tensors[name].shape
            a = tiny_models.generate_uniform(f"{name}/a", RANK, input_size) / input_size**0.5
            b = tiny_models.generate_uniform(f"{name}/b", output_size, RANK) / 20
            pairs[name] = a.astype("f4"), b.astype("f4")
    return pairs
