"""Records losses and gradients from TRL's trainers and from PyTorch, so that the default tests need neither.

Run it after changing tests/support/finetuning.py or a model in tests/support/tiny_models.py.
It needs the `reference` extra.
"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import trl
from datasets import Dataset
from record_peft import build_lora_model, build_padded_batch, collect_gradients
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import finetuning, tiny_bert, tiny_models


def load_tokenizer(directory: Path) -> PreTrainedTokenizerFast:
    end_token = "<|endoftext|>"
    return PreTrainedTokenizerFast(
        tokenizer_file=str(directory / "tokenizer.json"),
        eos_token=end_token,
        pad_token=end_token,
        chat_template=finetuning.TEMPLATE,
    )


def get_trainer_options(directory: Path) -> dict:
    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False, "max_steps": 1}
    return options | {"output_dir": str(directory / "output"), "max_grad_norm": 0, "save_strategy": "no"}


def run_first_step(trainer, layers: dict, name: str) -> dict[str, np.ndarray]:
    """The trainers copy an existing adapter as the reference, so the adapter is set only after their construction."""
    results = {}
    training_step = trainer.training_step

    def record_step(*arguments, **keywords):
        loss = training_step(*arguments, **keywords)
        results.update(collect_gradients(layers, name), **{f"{name}/loss": loss.item()})
        return loss

    for module in trainer.model.modules():
        if "ref" in getattr(module, "lora_B", ()):
            module.lora_B["ref"].weight.data.zero_()
    trainer.training_step = record_step
    trainer.train()
    return {key: finetuning.sample_gradient(np.asarray(values)) for key, values in results.items()}


def record_dpo(directory: Path) -> dict[str, np.ndarray]:
    model, layers = build_lora_model("llama", directory)
    config = trl.DPOConfig(per_device_train_batch_size=len(finetuning.PREFERENCES), **get_trainer_options(directory))
    dataset = Dataset.from_list(finetuning.PREFERENCES)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=dataset, processing_class=load_tokenizer(directory))
    return run_first_step(trainer, layers, "dpo")


def record_grpo(directory: Path) -> dict[str, np.ndarray]:
    model, layers = build_lora_model("llama", directory)
    tokenizer = load_tokenizer(directory)
    rewards = {text: reward for group in finetuning.ROLLOUTS.values() for text, reward in group.items()}
    config = trl.GRPOConfig(
        per_device_train_batch_size=len(rewards),
        num_generations=len(rewards) // len(finetuning.ROLLOUTS),
        beta=finetuning.KL_WEIGHT,
        **get_trainer_options(directory),
    )

    def get_fixed_completions(prompts: list[str], _trainer) -> dict:
        texts = [text for prompt in dict.fromkeys(prompts) for text in finetuning.ROLLOUTS[prompt]]
        completion_ids = tokenizer(texts).input_ids
        logprobs = [[0.0] * len(ids) for ids in completion_ids]
        rewards_by_index = [rewards[text] for text in texts]
        return {
            "prompt_ids": tokenizer(prompts).input_ids,
            "completion_ids": completion_ids,
            "logprobs": logprobs,
            "fixed_reward": rewards_by_index,
        }

    def get_rewards(fixed_reward: list[float], **_) -> list[float]:
        return fixed_reward

    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=get_rewards,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": list(finetuning.ROLLOUTS)}),
        processing_class=tokenizer,
        rollout_func=get_fixed_completions,
    )
    return run_first_step(trainer, layers, "grpo")


def record_full(name: str, directory: Path) -> dict[str, np.ndarray]:
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    model.get_input_embeddings().padding_idx = None  # Gemma's is a real token here, and would get no gradient
    loss = model(**build_padded_batch(directory)).loss
    loss.backward()
    architecture = tiny_models.get_architecture(name)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.config.num_hidden_layers)
    results = {f"full/{name}/loss": np.array(loss.item())}
    for path, parameter in model.named_parameters():
        gradient = parameter.grad.numpy()
        if architecture == "llama" and ("q_proj" in path or "k_proj" in path):
            gradient = gradient.reshape(-1, 2, model.config.head_dim // 2, *gradient.shape[1:]).swapaxes(1, 2)
        results[f"full/{name}/{names.get_name(path, ('.weight', '.bias'))}"] = finetuning.sample_gradient(gradient)
    return results


def record_contrastive(directory: Path) -> dict[str, np.ndarray]:
    model = SentenceTransformer(str(directory), device="cpu").eval()
    columns = [model.preprocess([record[key] for record in finetuning.TRIPLETS]) for key in finetuning.TRIPLETS[0]]
    loss = MultipleNegativesRankingLoss(model)(columns, None)
    loss.backward()
    layer = model[0].auto_model.encoder.layer[0]
    gradients = {"attn_q": layer.attention.self.query.weight.grad, "ffn_down": layer.output.dense.weight.grad}
    results = {f"contrastive/blk.0.{name}.weight": values.numpy() for name, values in gradients.items()}
    return {key: finetuning.sample_gradient(values) for key, values in results.items()} | {
        "contrastive/loss": loss.item()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = {
            name: tiny_models.write_hf_model(name, Path(temporary_directory, name)) for name in finetuning.PEFT_MODELS
        }
        arrays = record_dpo(paths["llama"]) | record_grpo(paths["llama"])
        for name, path in paths.items():
            arrays |= record_full(name, path)
        arrays |= record_contrastive(tiny_bert.write_hf_model("bert/mean", Path(temporary_directory, "bert")))
    np.savez_compressed(finetuning.OBJECTIVE_REFERENCE_PATH, **arrays)
    print(f"Recorded {len(arrays)} arrays in {finetuning.OBJECTIVE_REFERENCE_PATH}")


if __name__ == "__main__":
    main()
