import json

from support.cli import assert_fails, run_cli

SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


def test_json_schema_option_reads_file(model_path, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    result = run_cli("run", model_path, "Hi", "--json-schema", tmp_path / "schema.json")
    assert [type(item) for item in json.loads(result.stdout)] == [bool, bool]


def test_run_prints_reasoning_to_stderr(write_constant_model, tmp_path):
    (tmp_path / "thinking.jinja").write_text("{{ messages[0].content }}<think>")
    arguments = [write_constant_model("Hm</think>"), "Hi", "--chat-template", tmp_path / "thinking.jinja"]
    result = run_cli("run", *arguments, "--think", "--grammar", 'root ::= "yes"')
    assert result.stdout == "yes\n" and result.stderr.startswith("Hm\n")


def test_run_rejects_invalid_constraints_before_resolving_model():
    assert_fails(run_cli("run", "absent.gguf", "Hi", "--json-schema", '{"uniqueItems": true}'), 1, "uniqueItems")
    assert_fails(run_cli("run", "absent.gguf", "Hi", "--json-schema", "schema.jsn"), 1, "schema.jsn")
    assert_fails(run_cli("run", "absent.gguf", "Hi", "--json", "--regex", "a"), 1, "cannot go together")


def test_reasoning_flags_and_template_variables_reach_the_model(write_constant_model, tmp_path):
    source = "{{ raise_exception(reasoning_effort ~ tone) if tone }}{{ messages[0].content }}<think>"
    (tmp_path / "thinking.jinja").write_text(source)
    arguments = [write_constant_model("Hm"), "Hi", "--chat-template", tmp_path / "thinking.jinja", "--max-tokens", 40]
    result = run_cli("run", *arguments, "--reasoning-budget", 2)
    assert result.stderr.startswith("HmHm\n") and result.stdout.startswith("HmHmHm")
    result = run_cli("run", *arguments, "--reasoning-effort", "max", "--chat-template-kwargs", '{"tone": "dry"}')
    assert_fails(result, 1, "highdry")


def test_suffix_flag_requests_fill_in_the_middle(model_path):
    assert_fails(run_cli("run", model_path, "a", "--suffix", "z"), 1, "fill-in-the-middle")
