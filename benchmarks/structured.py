"""Measures decode speed under a JSON schema, and the first schema's wait for the vocabulary index.

python benchmarks/structured.py MODEL... [--turns N]
"""

import argparse
import time
from statistics import median

from tables import print_header, print_row

import ropewalk

_TOKEN_COUNT = 128
_PROMPT = 'The largest cities of Europe, each with its "name", "population", "history" and "sights", as JSON:\n'


def _build_cities_schema(string_schema: dict[str, object]) -> dict[str, object]:
    sights = {"type": "array", "items": string_schema, "maxItems": 3}
    properties = {"name": string_schema, "population": {"type": "integer"}, "history": string_schema, "sights": sights}
    city = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": city, "minItems": 20}


# Logits are not computed for masked tokens, so punctuation and keys are cheaper than free text. Prose is the hard case.
_CASES = {
    "none": {"ignore_eos": True},
    "records": {"json_schema": _build_cities_schema({"type": "string"})},
    "records with maxLength": {"json_schema": _build_cities_schema({"type": "string", "maxLength": 60})},
    "one long string": {"json_schema": {"type": "string", "minLength": 2000}},
}


def _measure_decode_rate(model: ropewalk.Model, seed: int, options: dict[str, object]) -> float:
    """Return the tokens per second after the first token, which prefill produces."""
    deltas = model.generate(_PROMPT, stream=True, max_tokens=_TOKEN_COUNT, seed=seed, speculate=False, **options)
    times = [time.perf_counter() for _ in deltas]
    return (len(times) - 1) / (times[-1] - times[0])


def _measure_first_token_seconds(model: ropewalk.Model) -> float:
    start_time = time.perf_counter()
    model.generate(_PROMPT, max_tokens=1, **_CASES["records"])
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument(
        "--turns", type=int, default=5, help="Rounds in which the cases alternate; medians are reported."
    )
    arguments = parser.parse_args()
    print_header(["Model"], ["First schema", "Later", *(f"{name}, tokens/s" for name in _CASES)])
    for source in arguments.models:
        with ropewalk.load(source) as model:
            model.generate(_PROMPT, max_tokens=8)
            first_token_cells = [f"{_measure_first_token_seconds(model):.3f} s" for _ in range(2)]
            rounds = [
                [_measure_decode_rate(model, seed, case) for case in _CASES.values()] for seed in range(arguments.turns)
            ]
            unconstrained_rate, *rates = map(median, zip(*rounds, strict=True))
            print_row(
                model.info.name,
                *first_token_cells,
                f"{unconstrained_rate:.1f}",
                *(f"{rate:.1f} ({rate / unconstrained_rate - 1:+.1%})" for rate in rates),
            )


if __name__ == "__main__":
    main()
