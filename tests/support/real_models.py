"""The real model and texts of the reference tests, and logits from ropewalk and from llama.cpp."""

import ropewalk
from support import tiny_models

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A ropewalk is a long, narrow building where strands of hemp were laid out and twisted into rope. Because a ship "
    "of the line needed cables more than two hundred metres long, some of these sheds stretched for a quarter of a "
    "mile, and the spinners walked backwards down them all day with the fibre wrapped around their waists. The dust "
    "caught fire easily, so towns pushed the trade out to their edges, where many streets still carry its name.",
    'def median(values):\n    """The middle value, or the mean of the two in the middle."""\n'
    "    ordered = sorted(values)\n    half, odd = divmod(len(ordered), 2)\n    if odd:\n        return ordered[half]\n"
    "    return (ordered[half - 1] + ordered[half]) / 2\n\n\nprint(median([3, 1, 4, 1, 5, 9, 2, 6]))\n",
    "Le train de 7 h 42 est parti avec vingt minutes de retard. Am nächsten Morgen lag die ganze Stadt unter Schnee, "
    "und niemand ging zur Arbeit. 東京の朝は早く、駅はいつも人でいっぱいです。If 3x + 7 = 22, then 3x = 15 and x = 5.",
]
TOKENS = tiny_models.REFERENCE_TOKENS[:40]


def compute_logits(source, tokens=TOKENS, **options):
    with ropewalk.load(source, exact=True, **options) as model:
        return model.logits(tokens)


def load_llama_cpp(path, **options):
    from llama_cpp import Llama

    return Llama(str(path), n_ctx=512, logits_all=True, verbose=False, **options)


def compute_llama_cpp_logits(llama_cpp_model, tokens=TOKENS):
    llama_cpp_model.eval(tokens)
    return llama_cpp_model.scores[: len(tokens)]
