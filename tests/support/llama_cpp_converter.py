"""Runs the converter of the llama.cpp checkout at ROPEWALK_TEST_LLAMA_CPP on a tiny model, with the same arguments."""

import os
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(os.environ["ROPEWALK_TEST_LLAMA_CPP"])
    sys.path[:1] = [str(checkout), str(checkout / "gguf-py")]
    import conversion

    get_model_class = conversion.get_model_class

    def get_tiny_model_class(*args, **options):
        """The converter identifies real tokenizers by a hash, so it must be told about the tiny one."""
        model_class = get_model_class(*args, **options)
        inner_classes = [value for value in vars(model_class).values() if isinstance(value, type)]  # it may delegate
        for tiny_class in (model_class, *inner_classes):
            tiny_class.set_vocab = lambda model: model._set_vocab_gpt2()
            tiny_class.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
        return model_class

    conversion.get_model_class = get_tiny_model_class
    runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")
