import json

import pytest

from paddle_infer import SamplingParams
from paddle_infer.cli.flags import SAMPLING_FLAGS
from tests.support.command import assert_refused, run_command

SCHEMA = {"enum": ["正面", "负面"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    file, grammar = tmp_path / "saved", 'start: WORD\nWORD: "正面"\n'
    file.write_text(json.dumps(SCHEMA, ensure_ascii=False, indent=2), encoding, newline="\r\n")
    assert SAMPLING_FLAGS.build(json_schema=str(file)) == SamplingParams(json_schema=SCHEMA)
    file.write_text(grammar, encoding, newline="\r\n")
    assert SAMPLING_FLAGS.build(grammar=str(file)) == SamplingParams(grammar=grammar)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({"json_schema": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"choices": ["yes, no"]}, {"choices": ["yes", "no"]}),
        ({"choices": ["yes, please", "no"]}, {"choices": ["yes, please", "no"]}),
        ({"logit_bias": ["5=-100", "2=0.5"]}, {"logit_bias": {2: 0.5, 5: -100}}),
    ],
)
def test_a_flag_sets_its_field(flags, fields):
    assert SAMPLING_FLAGS.build(**flags) == SamplingParams(**fields)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json-schema", "absent.json"], "absent.json"),
        (["--json-schema", "{"], "valid JSON"),
        (["--json-schema", '{"contains": {}}'], "contains"),
        (["--regex", "("], "regex"),
        (["--logit-bias", "5"], "--logit-bias"),
        (["--regex", "a", "--choices", "a"], "only one"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(tmp_path, flags, cause):
    assert_refused(run_command("generate", "--model", tmp_path, *flags, "Hi"), cause)
