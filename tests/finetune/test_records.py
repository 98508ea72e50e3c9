"""Reading training records from files and lists, in every supported format."""

import csv
import io
import json
import random

import pytest

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.records import read_records

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
SPECIAL_CHARACTERS = ' ,;"[]{}é😀\t\n\\\u2028'
VALID_RECORD = '{"prompt": "Q", "completion": "A"}'


def load_records(data):
    warnings = DataWarnings()
    return list(read_records(data, warnings)), warnings.format_lines()


def write_file(directory, name, text):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / name


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [SYSTEM, USER, ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
        ({"Messages": [{"Role": "User", "CONTENT": "Q"}, ASSISTANT | {"tool_calls": []}]}, [USER, ASSISTANT]),
        ({"messages": json.dumps([USER, ASSISTANT]), "text": None}, [USER, ASSISTANT]),
        (
            {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            [SYSTEM, USER, ASSISTANT],
        ),
        ({"prompt": "Q", "completion": 0}, [USER, ASSISTANT | {"content": "0"}]),
        ({"prompt": [USER], "completion": [ASSISTANT]}, [USER, ASSISTANT]),
        ({"input": "Q", "output": "A"}, [USER, ASSISTANT]),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["Q", "A"]]}, [USER, ASSISTANT] * 2),
        ({"instruction": "Q", "input": "I", "output": "A"}, [USER | {"content": "Q\n\nI"}, ASSISTANT]),
    ],
)
def test_record_formats_convert_to_messages(record, messages):
    (chat,), warnings = load_records([record])
    assert (chat.messages, warnings) == (messages, [])


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"A": 1}'}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "add", "arguments": {"A": 1}}]},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"A": 1}'}},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"A": 1}}'},
    ],
)
def test_tool_call_formats_are_normalized(message):
    (chat,), _ = load_records([{"messages": [USER, message], "tools": '[{"name": "add"}]'}])
    call = {"type": "function", "function": {"name": "add", "arguments": {"A": 1}}}
    assert chat.messages[1] == {"role": "assistant", "content": "", "tool_calls": [call]}
    assert chat.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize("seed", range(60))
def test_text_round_trips_through_every_file_format(tmp_path, seed):
    rng = random.Random(seed)
    pairs = [
        [f"a{''.join(rng.choices(SPECIAL_CHARACTERS, k=rng.randrange(9)))}z" for _ in "pc"]
        for _ in range(rng.randint(1, 5))
    ]
    keys = [rng.choice([str.lower, str.upper, str.title])(key) for key in ("prompt", "completion")]
    records = [dict(zip(keys, pair, strict=True)) for pair in pairs]
    options = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
    files = {
        "a.json": json.dumps(records, **options),
        "a.jsonl": "".join(json.dumps(record, **options) + "\n" * rng.randint(1, 3) for record in records),
    }
    for name, delimiter in {"a.csv": ",", "b.csv": ";", "a.tsv": "\t"}.items():
        if delimiter == "\t" and any({"\t", "\n"} <= set("".join(pair)) for pair in pairs):
            continue  # the lines of such a row may look like separate rows
        table = io.StringIO()
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([[], keys, [], *pairs])
        files[name] = table.getvalue()
    for name, text in files.items():
        contents = rng.choice(["", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n"]))
        chats, warnings = load_records(write_file(tmp_path, name, contents))
        assert ([[message["content"] for message in chat.messages] for chat in chats], warnings) == (pairs, []), name


@pytest.mark.parametrize("seed", range(20))
def test_truncated_record_error_names_line(tmp_path, seed):
    rng = random.Random(seed)
    lines = [rng.choice([VALID_RECORD, ""]) for _ in range(9)]
    truncated_index = rng.randrange(9)
    lines[truncated_index] = VALID_RECORD[: rng.randrange(1, len(VALID_RECORD))]
    with pytest.raises(InputError, match=rf"a\.jsonl, line {truncated_index + 1}: "):
        load_records(write_file(tmp_path, "a.jsonl", "\n".join(lines)))


def test_text_file_is_one_document_unless_it_contains_records(tmp_path):
    assert load_records(write_file(tmp_path, "a.txt", "\ufeff\r\nOne,\r\n\r\ntwo.\r\n"))[0][0].text == "One,\n\ntwo."
    for text in (VALID_RECORD, "prompt\tcompletion\nQ\tA"):
        assert load_records(write_file(tmp_path, "a.txt", text))[0][0].messages == [USER, ASSISTANT]


def test_csv_reader_accepts_long_cells_and_restores_global_limit(tmp_path):
    limit = csv.field_size_limit()
    text = "a" * (limit + 1)
    assert load_records(write_file(tmp_path, "a.csv", f"text\n{text}"))[0][0].text == text
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "text", "error_pattern"),
    [
        ("a.jsonl", f'{VALID_RECORD}\n\n{{"prompt": "Q"}}', r"line 3: .*\['prompt'\]"),
        ("a.jsonl", f"{VALID_RECORD}\n7", "line 2: .*JSON object"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: .*twice"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .*twice"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*surrogate"),
        ("a.jsonl", VALID_RECORD.encode() + b"\n\xe9", "line 2: .*UTF-8"),
        ("a.json", f'[\n{VALID_RECORD},\n{{"prompt": "Q",\n"reply": "A"}}]', "line 3: .*--completion-template"),
        ("a.json", f"[\n{VALID_RECORD},\n", "line 3: .*closed"),
        ("a.json", f"[{VALID_RECORD}]\n[{VALID_RECORD}]", "line 2: .*one array"),
        ("a.csv", 'prompt,completion\n"Q\nQ",A\nQ,A,more', "line 4: .*no column name"),
        ("a.csv", 'prompt,completion\nQ,"A\nQ,A\n', "line 2: .*quote"),
        ("a.csv", "Q,A\nR,B\n", "line 2: .*header"),
    ],
)
def test_malformed_file_error_names_line(tmp_path, name, text, error_pattern):
    with pytest.raises(InputError, match=f"{name}.*{error_pattern}"):
        load_records(write_file(tmp_path, name, text))


@pytest.mark.parametrize(
    ("messages", "error_pattern"),
    [
        ([USER], "no training target"),
        ([USER, ASSISTANT | {"role": "pirate"}], "pirate"),
        ([USER, ASSISTANT | {"weight": 0.5}], "0 or 1"),
        ([USER, ASSISTANT | {"tool_calls": [{"name": "add", "arguments": "{"}]}], "arguments"),
        ([USER, ASSISTANT | {"tool_calls": [{}]}], r"tool_calls\[0\]"),
    ],
)
def test_invalid_chat_error_names_record_index(messages, error_pattern):
    with pytest.raises(InputError, match=rf"data\[1\]: .*{error_pattern}"):
        load_records([{"text": "a"}, {"messages": messages}])


def test_missing_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        load_records(tmp_path / "missing.jsonl")


def test_warnings_count_ignored_data():
    record_with_unknown_key = {"prompt": "Q", "completion": "A", "rejected": "B"}
    records, warnings = load_records(
        [
            record_with_unknown_key,
            {"text": " "},
            record_with_unknown_key,
            {"messages": [ASSISTANT, USER, ASSISTANT, USER]},
        ]
    )
    assert records[-1].completion_indices == [2]
    assert warnings == [
        "Ignored the key 'rejected': 2 records, from data[0].",
        "Skipped empty text: 1 record, at data[1].",
        "Kept an assistant turn that comes before any user message as context only: 1 record, at data[3].",
        "Ignored the messages after the last reply: 1 record, at data[3].",
    ]
