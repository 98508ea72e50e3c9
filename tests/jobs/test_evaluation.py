"""`ropewalk.evaluate` against the trainer's loss, the model's logits, scikit-learn and SciPy."""

import json
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import ropewalk
from ropewalk.cli.evaluate import format_evaluation
from ropewalk.jobs.evaluation import ChangedRow, Evaluation, Scores
from ropewalk.jobs.metrics import compute_class_metrics, estimate_proportion, estimate_ratio

ROWS = [
    {"prompt": f"{word} {n}", "completion": label} for n in range(8) for word, label in [("cat", "a"), ("dog", "b")]
]


@pytest.mark.parametrize(("successes", "count"), [(0, 5), (3, 10), (40, 40)])
def test_proportion_interval_matches_scipy(successes, count):
    estimate = estimate_proportion(successes, count)
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    np.testing.assert_allclose([estimate.low, estimate.high], expected, atol=1e-12)


def test_ratio_interval_matches_bootstrap():
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 30, 400)
    totals = weights * rng.gamma(2, 1, 400)
    estimate = estimate_ratio(totals, weights)
    indices = rng.integers(0, 400, (4000, 400))
    expected = np.quantile(totals[indices].sum(1) / weights[indices].sum(1), [0.025, 0.975])
    np.testing.assert_allclose([estimate.low, estimate.high], expected, atol=0.015)


def test_class_metrics_match_scikit_learn():
    rng = np.random.default_rng(1)
    expected, predicted = rng.choice(list("abc"), 200), rng.choice(list("abcz"), 200)
    classes, confusion = compute_class_metrics(Counter(zip(expected, predicted, strict=True)))
    precision, recall, *_ = metrics.precision_recall_fscore_support(
        expected, predicted, labels=list("abc"), average=None
    )
    assert [(entry.precision.value, entry.recall.value) for entry in classes.values()] == [
        *zip(precision, recall, strict=True)
    ]
    assert [[*row.values()] for row in confusion.values()] == metrics.confusion_matrix(expected, predicted)[:3].tolist()


def test_evaluate_compares_adapter_and_matches_validation_loss(model_path, tmp_path):
    training = ropewalk.train(
        model_path,
        data=ROWS,
        val_data=ROWS,
        out=tmp_path / "a.gguf",
        steps=50,
        learning_rate=0.01,
        exact=True,
        keep_best=False,
    )
    result = ropewalk.evaluate(model_path, data=ROWS, lora=training.out, exact=True, out=tmp_path / "rows.jsonl")
    losses = [result.base.loss.value, result.adapter.loss.value]
    np.testing.assert_allclose(losses, [training.validation[0], training.validation[50]], atol=1e-4)
    assert (result.base.exact_match.value, result.adapter.exact_match.value, result.accuracy_change.value) == (0, 1, 1)
    assert result.adapter.confusion["a"] == {"a": 8, "b": 0, "(other)": 0}
    assert [row.adapter for row in result.changed_rows] == [row["completion"] for row in ROWS]
    rows = [*map(json.loads, (tmp_path / "rows.jsonl").read_text().split("\n")[:-1])]
    assert [(row["base_correct"], row["adapter_correct"]) for row in rows] == [(False, True)] * 16


def test_evaluate_ranks_choices_by_log_likelihood(model_path):
    choices = ["x", "y", "z"]
    with ropewalk.load(model_path, exact=True) as model:

        def find_best_choice(question):
            prompt = model.tokenize_chat([{"role": "user", "content": question}])
            sequences = [prompt + model.tokenizer.encode(text + "<|endoftext|>")[-2:] for text in choices]
            logprobs = [
                special.log_softmax(model.logits(tokens)[-3:-1], -1)[[0, 1], tokens[-2:]] for tokens in sequences
            ]
            return int(np.argmax(np.sum(logprobs, 1)))

        best = [find_best_choice(f"q{n}") for n in range(4)]
    answers = [best[0], "ABC"[best[1]], choices[best[2]], (best[3] + 1) % 3, "Z"]
    rows = [{"question": f"q{n}", "choices": choices, "answer": answer} for n, answer in enumerate(answers)]
    scores = ropewalk.evaluate(model_path, data=rows, exact=True).base
    assert (scores.choice_accuracy.value, scores.choice_accuracy.count, scores.error_count) == (0.75, 4, 1)


def test_evaluate_reads_integer_answer_as_index_of_numeric_choices(model_path, tmp_path):
    cases = [(["1", "2", "3"], 2), (["1", "2", "3"], "2"), ([1, 2, 3], 2), (["10", "20"], 20)]
    rows = [{"question": "q", "choices": choices, "answer": answer} for choices, answer in cases]
    ropewalk.evaluate(model_path, data=rows, out=tmp_path / "rows.jsonl")
    lines = (tmp_path / "rows.jsonl").read_text().splitlines()
    assert [json.loads(line)["expected"] for line in lines] == ["3", "2", "2", "20"]


def test_evaluate_matches_choices_that_are_json(model_path):
    rows = [{"question": "q", "choices": ["[0,1]", "[1,2]"], "answer": answer} for answer in "AB"]
    assert ropewalk.evaluate(model_path, data=rows).base.choice_accuracy.value == 0.5


def test_changed_rows_show_start_of_text_without_spaces():
    scores = Scores(None, None, None, None, {}, {}, 0, None)
    row = ChangedRow("row 1", "a\nb", "绳" * 150, "索")
    lines = format_evaluation(Evaluation(1, scores, scores, changed_rows=[row])).splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines[-3:]] == ["a b", "绳" * 99 + "…", "索"]


def test_evaluate_measures_schema_validity(model_path):
    rows = [{"prompt": f"n{n}"} for n in range(3)]
    for pattern, expected in [("[1-4]", 1), ("[5-9]", 0), ("\\{", 0)]:
        scores = ropewalk.evaluate(model_path, data=rows, regex=pattern, check_schema={"maximum": 4}).base
        assert (scores.schema_validity.value, scores.loss) == (expected, None)


def test_train_prints_eval_command_for_held_out_rows(model_path, tmp_path):
    data_path = tmp_path / "my data.csv"
    data_path.write_text("text,label\n,skipped\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in ROWS))
    command = [sys.executable, "-m", "ropewalk", "train", model_path, "--data", data_path, "--out", tmp_path / "a.gguf"]
    command += ["--prompt-template", "Is {text}?", "--completion-template", "{label}", "--steps", "2"]
    command += ["--val-split", "0.25", "--exact", "--log-dir", tmp_path / "log"]
    training = subprocess.run(command, capture_output=True, text=True, check=True)
    (eval_command,) = [line for line in training.stderr.splitlines() if line.startswith("ropewalk eval")]
    arguments = [sys.executable, "-m", *shlex.split(eval_command)]
    result = json.loads(subprocess.check_output([*arguments, "--json"]))
    assert result["row_count"] == 4
    assert f"validation {result['adapter']['loss']['value']:.3f}" in training.stderr
    assert "The adapter changed" in subprocess.check_output(arguments, text=True)
