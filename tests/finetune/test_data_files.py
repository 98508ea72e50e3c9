"""Data files as people have them give the records of a clean file, or an error that names the cause."""

import bz2
import gzip
import json
import lzma

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.mock_hub import hub  # noqa: F401

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import ColumnTemplate, DataOptions
from ropewalk.finetune.data.readers import text_file
from ropewalk.finetune.data.records import read_records
from ropewalk.finetune.data.sources import VALIDATION_SPLITS, resolve_data

PAIRS = [["Café?", "Oui"], ["Where?", "In the shed."]]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = "prompt,completion\nCafé?,Oui\nWhere?,In the shed.\n"
TEMPLATES = {"prompt_template": "Classify: {Sentence}", "completion_template": "{label}"}


def read_contents(data, warnings=None, **options):
    records = read_records(data, warnings or DataWarnings(), DataOptions(**options))
    return [[message["content"] for message in record.messages] for record in records]


@pytest.fixture
def write_file(tmp_path):
    def write_contents(name, contents):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tmp_path / name

    return write_contents


FILE_VARIANTS = {
    "gzip.jsonl.gz": gzip.compress(JSONL.encode()),
    "bzip2.csv.bz2": bz2.compress(CSV.encode("utf-16")),
    "xz.jsonl.xz": lzma.compress(JSONL.encode()),
    "utf16.csv": CSV.encode("utf-16"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "separator-line.csv": "sep=;\n" + CSV.replace(",", ";"),
    "index.csv": ",prompt,completion\n0,Café?,Oui\n1,Where?,In the shed.\n",
    "unnamed.csv": "Unnamed: 0,prompt,completion\n0,Café?,Oui\n1,Where?,In the shed.\n",
    "padded.csv": 'prompt,    completion\nCafé?  ,   "Oui"\n Where?,    In the shed.\n',
    "concatenated.csv": "\ufeffprompt,completion\nCafé?,Oui\n\ufeffprompt,completion\nWhere?,In the shed.\n",
    "title.txt": "Title: FAQ export\n" + CSV,
    "comment.txt": "# exported 2027\n" + JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(RECORDS)} for key in RECORDS[0]}),
    "nan.jsonl": JSONL.replace("{", '{"input": NaN, '),
    "nan.csv": "instruction,input,output\nCafé?,NaN,Oui\nWhere?,,In the shed.\n",
}


@pytest.mark.parametrize("block_size", [1 << 16, 64])
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variant_gives_clean_records(name, block_size, write_file, monkeypatch):
    monkeypatch.setattr(text_file, "_BLOCK_CHARACTERS", block_size)
    assert read_contents(write_file(name, FILE_VARIANTS[name])) == PAIRS


@pytest.mark.parametrize("block_size", range(1, 12))
def test_json_records_may_span_blocks(block_size, write_file, monkeypatch):
    monkeypatch.setattr(text_file, "_BLOCK_CHARACTERS", block_size)
    records = [record | {"label": True, "input": None} for record in RECORDS]
    assert read_contents(write_file("a.json", json.dumps(records))) == PAIRS


@pytest.mark.parametrize(
    ("name", "contents", "pattern"),
    [
        ("a.yaml", "- prompt: a\n  completion: b\n", "YAML file"),
        ("a.csv", CSV.encode("cp1252"), "line 2: .*--encoding"),
        ("a.csv", CSV.encode("utf-16-le"), "--encoding"),
        ("a.txt", b"a\n\0\0", "line 2: .*--encoding"),
        ("a.tsv", 'prompt\tcompletion\nSay?\t"Go\nWho?\tBob\nTall?\t6 ft 2"\n', "line 2: .*quote"),
        (
            "a.jsonl",
            '{"text": "I loved it", "label": "pos"}',
            "'{text}' --completion-template '{label}'.*--text-column",
        ),
        ("a.txt", "sentence\tlabel\nI loved it\tpos\n", "line 2: .*--prompt-template '{sentence}'"),
        ("a.jsonl", '{"prompt": "Q", "chosen": "A", "rejected": "B"}', "--objective dpo"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "Cannot read"),
        ("a.parquet", "not Parquet", "Cannot read"),
        ("a.arrow", "not Arrow", "Cannot read"),
        ("a.xlsx", "not a workbook", "Cannot read"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unreadable_file_error_names_cause(name, contents, pattern, write_file):
    with pytest.raises(InputError, match=pattern):
        read_contents(write_file(name, contents))


def test_encoding_applies_only_without_byte_order_mark(write_file):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        assert read_contents(write_file("a.csv", CSV.encode(encoding)), encoding="cp1252") == PAIRS
    with pytest.raises(InputError, match="encoding must be"):
        DataOptions(encoding="rot13")


def test_table_cells_keep_indents_and_literal_quotes(write_file):
    path = write_file("a.csv", 'prompt,completion\nA," return 1 "\nB,    return 2\nC,"NaN"\n')
    assert read_contents(path) == [["A", " return 1 "], ["B", "    return 2"], ["C", "NaN"]]
    path = write_file("a.tsv", 'prompt\tcompletion\n"Go" he said\t6 ft 2"\nB\t"x\ny"\n')
    assert read_contents(path) == [['"Go" he said', '6 ft 2"'], ["B", "x\ny"]]


def test_arrow_formats_give_records_with_class_names(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"sentence": ["Good", "Bad", "Hm"], "label": [1, 0, -1]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    for name, create_writer in {"stream.arrow": pa.ipc.new_stream, "file.arrow": pa.ipc.new_file}.items():
        with create_writer(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table)
    for path in tmp_path.iterdir():
        warnings = DataWarnings()
        assert read_contents(path, warnings, **TEMPLATES) == [["Classify: Good", "pos"], ["Classify: Bad", "neg"]]
        assert warnings.format_lines() == [f"Skipped records with an empty completion: 1 record, at {path}, row 3."]


def test_arrow_null_padding_is_dropped(tmp_path):
    def make_record(name, arguments, properties):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        function = {"name": name, "parameters": {"type": "object", "properties": properties}}
        messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"type": "function", "function": function}]}

    nullable = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    records = [
        make_record("ring", {"times": 2, "tone": None}, {"times": {"type": "integer"}, "tone": nullable}),
        make_record("open", {"room": "shed"}, {"room": {"type": "string"}}),
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for chat, record in zip(read_records(tmp_path / "a.parquet", DataWarnings()), records, strict=True):
        assert (chat.messages, chat.tools) == (record["messages"], record["tools"])


def test_workbook_sheets_with_records_are_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    for row in (["FAQ export"], [], ["Question", "Answer"], *PAIRS, ["2 + 2?", 4]):
        (workbook["FAQ"] if "FAQ" in workbook else workbook.create_sheet("FAQ")).append(row)
    workbook.save(tmp_path / "a.xlsx")
    warnings = DataWarnings()
    assert read_contents(tmp_path / "a.xlsx", warnings) == [*PAIRS, ["2 + 2?", "4"]]
    assert [line.split(":")[0] for line in warnings.format_lines()] == [
        "Ignored a sheet with other columns",
        "Ignored the rows above the header",
    ]


def test_directories_and_lists_are_read_in_order(write_file, tmp_path):
    paths = [write_file(f"all/{index}/a.jsonl", json.dumps(record)) for index, record in enumerate(RECORDS)]
    for name in ("all/README.md", "all/.cache/a.json", "all/photo.png"):
        write_file(name, "not data")
    assert read_contents(tmp_path / "all") == read_contents(paths) == PAIRS


def test_directory_with_splits_contributes_one(write_file, tmp_path):
    train, valid, test = (write_file(f"{split}.jsonl", JSONL) for split in ("train", "valid", "test"))
    assert resolve_data(tmp_path) == [train]
    assert resolve_data(tmp_path, "val_data", VALIDATION_SPLITS) == [valid]
    assert resolve_data(f"{tmp_path}:test") == [test]
    write_file("more.jsonl", JSONL)
    with pytest.raises(InputError, match=r"more\.jsonl belongs to none"):
        resolve_data(tmp_path)


def test_hub_dataset_downloads_only_selected_split(hub, write_file):  # noqa: F811
    for subset in ("main", "hard"):
        for split, record in zip(("train", "test"), RECORDS, strict=True):
            write_file(f"served/{subset}/{split}-00000-of-00001.jsonl", json.dumps(record))
    assert read_contents("owner/repo:main/test") == PAIRS[1:]
    assert hub.downloads == ["main/test-00000-of-00001.jsonl"]
    for name, pattern in {
        "repo": "subsets are hard, main",
        "repo:main/dev": "are test, train",
        "no": "spelling",
    }.items():
        with pytest.raises(InputError, match=pattern):
            read_contents(f"owner/{name}")
    (hub.repo / "main").rename(hub.repo / "data")
    assert read_contents("owner/repo") == PAIRS[:1]


def test_column_template_inserts_values_as_text():
    template = ColumnTemplate('{"a": {"b": {count}}} {{count}} {Note}{tags}{absent}', "prompt_template")
    row = {"count": 2, "note": "{count}", "tags": ["é"], "absent": None}
    assert template.render_row(row) == '{"a": {"b": 2}} {count} {count}["é"]'
    with pytest.raises(InputError, match=r"names the column 'note', but this record has \['count'\]"):
        template.render_row({"count": 1})


def test_text_column_selects_documents():
    records = read_records([{"body": "A", "label": 1}], DataWarnings(), DataOptions(text_column="body"))
    assert [record.text for record in records] == ["A"]


def test_structured_replies_become_json():
    replies = [{"name": "Zoë", "age": 31}, [{"name": "Zoë"}], ["a"]]
    expected = [["Q", json.dumps(reply, ensure_ascii=False)] for reply in replies]
    assert read_contents([{"prompt": "Q", "completion": reply} for reply in replies]) == expected
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": replies[0]}]
    assert read_contents([{"messages": messages}]) == expected[:1]


def test_empty_and_negative_replies_are_not_learned():
    warnings = DataWarnings()
    unusable = [{"prompt": "Q", "completion": reply} for reply in ("", None, float("nan"))]
    labelled = [{"prompt": "Q", "completion": "A", "label": label} for label in (False, "False", True)]
    assert read_contents(unusable + labelled, warnings) == [["Q", "A"]]
    assert (warnings.record_count, warnings.skipped_count, warnings.excluded_count) == (6, 3, 2)
