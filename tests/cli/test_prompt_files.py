"""However a file of prompts was saved, it gives the rows of a clean one, or says what is wrong."""

import csv
import io
import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs import decoding, json_items, table_records
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.outputs.result_files import json_line

ROWS = [{"id": "007", "prompt": "Hello, café"}, {"id": "1.50", "prompt": 'Two\n\nlines; "好"'}]
CSV = 'id,prompt\n007,"Hello, café"\n1.50,"Two\n\nlines; ""好"""\n'
SEMICOLONS = 'id;prompt\n007;Hello, café\n1.50;"Two\n\nlines; ""好"""\n'
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LAYOUTS = {
    "clean.csv": CSV,
    "semicolons.CSV": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t ", "; "),
    "commas.tsv": CSV,
    "declared.csv": "sep=:\n" + SEMICOLONS.replace(";", ":").replace(": ", "; "),
    "title.csv": 'My "prompts, v2;\n,\n\n' + CSV,
    "blank rows.csv": CSV.replace("007", "\n,\n \n007") + ",\n\n",
    "padded.csv": CSV.replace("id,prompt", " id ,\xa0PROMPT "),
    "spaced.csv": CSV.replace(",p", ", P").replace(',"', ', "'),
    "empty columns.csv": CSV.replace("prompt\n", "prompt,,\n").replace('é"', 'é",,'),
    "joined.csv": CSV.replace("1.50", "\ufeffid,prompt\n1.50") + "\x1a",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "clean.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "loose.ndjson": "# Notes\n\n" + JSON_LINES.replace('"prompt"', '" Prompt"').replace("}\n", "},\n\n"),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "fenced.json": f"```json\n// a, [b\n{json.dumps(ROWS)[:-1]},]\n```",
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


def from_stdin(content, **options):
    with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(content))):
        return list(PromptFile("-", **options).rows())


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        file = PromptFile(str(tmp_path / name), **options)
        count, rows = file.count(), list(file.rows())
        assert count == len(rows)
        return rows

    return read


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_to_save_gives_the_same_rows(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"):
        for newline in ("\n", "\r\n", "\r"):
            rows = read(name, LAYOUTS[name].replace("\n", newline).encode(encoding))
            assert [(row.fields, row.prompt, row.error) for row in rows] == [(r, r["prompt"], None) for r in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.txt", ' a, "b" \n\n12\u2028x', {}, [{"prompt": ' a, "b" '}, {"prompt": "12\u2028x"}]),
        ("a.csv", 'Prompt\na, b;c\n"d\ne"\nPrompt\n', {}, [{"prompt": each} for each in ("a, b;c", "d\ne", "Prompt")]),
        ("a.tsv", 'prompt\tn\n"Hi" she said\t1\n', {}, [{"prompt": '"Hi" she said', "n": "1"}]),
        ("a.csv", ",n,n,prompt\n0,a,b,c\n", {}, [{"column_1": "0", "n": "a", "n_3": "b", "prompt": "c"}]),
        ("a.csv", "prompt,Prompt\na,b\n", {"column": "Prompt"}, [{"prompt": "a", "Prompt": "b"}]),
        ("a.txt", "ID\tQuestion\n1\tWhy\n", {"column": "question"}, [{"ID": "1", "question": "Why"}]),
        ("a.csv", "a,b\n", {"format": "text"}, [{"prompt": "a,b"}]),
        ("a.csv", "prompt\n你好\n".encode("gbk"), {"encoding": "gbk"}, [{"prompt": "你好"}]),
        ("a.txt", "é".encode("utf-8-sig"), {"encoding": "cp1252"}, [{"prompt": "é"}]),
        ("a.txt", "一a".encode("utf-16-le"), {"encoding": "utf-16-le"}, [{"prompt": "一a"}]),
        ("a.json", '["a"]\n[{"prompt": "b"} {"prompt": "c"}]', {}, [{"prompt": each} for each in "abc"]),
        ("a.json", '["a]", {"prompt": [1], "n": {}}]', {}, [{"prompt": "a]"}, {"prompt": [1], "n": {}}]),
        ("a.jsonl", '{"prompt": "a", "Prompt": 1}', {}, [{"prompt": "a", "Prompt": 1}]),
    ],
)
def test_particular_files(read, name, content, options, expected):
    rows = read(name, content, **options)
    assert [row.fields for row in rows] == expected and not any(row.error for row in rows)
    assert [row.prompt for row in rows] == [each[options.get("column", "prompt")] for each in expected]


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.csv", "prompt,Prompt \na,b\n", {}, ["2 columns", "--prompt-column"]),
        ("a.csv", "prompt,prompt\na,b\n", {"column": "prompt"}, ["2 columns", "Rename"]),
        ("a.csv", "Hello,1\nBye,2\n", {}, ["no header", "'Hello,1'", "--prompt-column", "--input-format text"]),
        ("a.csv", "Prompt\n\nid,prompt\n1,a\n", {}, ["line 1 and line 3"]),
        ("a.csv", b"prompt,n\xb0\na,1\n", {}, ["header", "0xB0", "--input-encoding"]),
        ("a.txt", "你好\n".encode("gbk"), {}, ["No row", "--input-encoding"]),
        ("a.txt", "Hi\n".encode("utf-16")[:-1], {}, ["cut off", "UTF-8"]),
        ("a.txt", "一a\nb\n".encode("utf-16-le"), {}, ["No row", "byte order", "utf-16-le"]),
        ("a.txt", "一a\nb\n".encode("utf-16-be"), {}, ["No row", "byte order", "utf-16-be"]),
        ("a.txt", "Hi", {"encoding": "base64"}, ["base64", "not known"]),
        ("a.tsv", 'id\tprompt\n1\t"Go\n2\tb\n3\t5"\n', {}, ["lines 2 to 4", "--input-quoting none"]),
        ("a.tsv", 'id\tprompt\n1\t"Go\n\nbad\n2\t""\n3\t5"\n', {}, ["lines 2 to 6"]),
        ("a.tsv", 'prompt\n"Go\n5"\n', {}, ["lines 2 to 3"]),
        ("a.csv", 'prompt\tn\n"Go\t1\n5"\t2\n', {}, ["lines 2 to 3"]),
        ("a.tsv", "prompt\nHi", {"quoting": "all"}, ["--input-quoting", "none"]),
        ("a.txt", "Hi", {"quoting": "none"}, ["--input-quoting", "CSV and TSV"]),
        ("a.txt", "Hi", {"format": "xml"}, ["--input-format", "tsv"]),
        ("a.txt", "Hi", {"format": "text", "column": "q"}, ["no columns"]),
        ("a.xlsx", b"PK\x03\x04\0\0", {}, ["workbook", "CSV"]),
        ("a.jsonl", '{"question": "Hi"}', {}, ["'question'", "--prompt-column"]),
        ("a.json", '{\n "prompts": ["Hi"]\n}', {}, ["'prompts'", "that list by itself"]),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b', {}, ["cut off", "line 3"]),
        ("a.json", '[{"prompt": "a"}}, "b"]', {}, ["stray bracket", "line 1"]),
    ],
)
def test_a_file_that_is_unclear_is_refused(read, name, content, options, words):
    with pytest.raises(RequestError) as raised:
        read(name, content, **options)
    assert all(word in str(raised.value) for word in words), raised.value


@pytest.mark.parametrize(
    ("name", "bad", "word"),
    [
        *[("a.csv", bad, word) for bad, word in [(b"2,x, y", "3 cells"), (b"2", "1 cell"), (b'2,"x', "quote")]],
        *[("a.csv", bad, word) for bad, word in [(b'2,"x" y', "quote"), (b"\xe9,x", "0xE9")]],
        *[("a.txt", bad, word) for bad, word in [(b"\xe9", "0xE9"), (b"x\0y", "NUL")]],
        *[
            (name, bad, word)
            for name in ("a.jsonl", "a.json")
            for bad, word in [
                (b"{'prompt': 'x'}", "not valid JSON"),
                (b'{"prompt": "5" tall"}', "not valid JSON"),
                (b'{"prompt": 5}', "a string"),
                (b'{"prompt": "x", "prompt": "y"}', "several"),
                (b'{"Prompt": "x", "PROMPT": "y"}', "several"),
                (b"null", "an object"),
            ]
        ],
    ],
)
def test_a_bad_row_costs_only_itself(read, name, bad, word):
    around = {
        "a.csv": b'id,prompt\n1,a\n%s\n3,b\n4,"c"\n',
        "a.txt": b"\na\n%s\nb\nc",
        "a.jsonl": b'\n{"prompt": "a"}\n%s\n{"prompt": "b"}\n"c"',
        "a.json": b'[\n{"prompt": "a"},\n%s,\n{"prompt": "b"}, "c"]',
    }
    first, failed, *others = read(name, around[name] % bad)
    assert [(row.prompt, row.error) for row in (first, *others)] == [("a", None), ("b", None), ("c", None)]
    assert word in failed.error and "line 3" in failed.error.lower()


def test_no_guess_is_silent(read, capsys):
    for content in (CSV, JSON_LINES, json.dumps(ROWS)):
        assert [row.fields for row in from_stdin(content.encode())] == ROWS
        assert "--input-format text" in capsys.readouterr().err
    assert [row.prompt for row in from_stdin(b"[1] Hi\n{x}\n")] == ["[1] Hi", "{x}"]
    assert not capsys.readouterr().err
    with pytest.raises(RequestError, match="--input-format"):
        from_stdin(b"Prompt, please\nHello\n")
    assert read("a.txt", "id,prompt\n1,a")[0].prompt == "id,prompt" and "--input-format csv" in capsys.readouterr().err
    assert len(read("a.csv", "Title\nprompt\na")) == 1 and "line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "quoting", "prompts", "noted"),
    [
        ("a.tsv", 'id\tprompt\n1\t"Go\n2\t5"\n', "none", ['"Go', '5"'], None),
        ("a.tsv", 'id\tprompt\n1\t"Go\n2\t5"\n', "csv", ["Go\n2\t5"], None),
        ("a.tsv", '"id"\t"prompt"\n1\t"Go\n2\t5"\n', None, ["Go\n2\t5"], "lines 2 to 3"),
        ("a.tsv", 'id\tprompt\n1\t"Go\non"\n2\t"5"""\n', None, ["Go\non", '5"'], None),
        ("a.tsv", 'id\tprompt\n1\ta\n2\t"Go"\n3\t"On"\n', None, ["a", "Go", "On"], "line 3"),
        ("a.tsv", 'prompt\tn\n"Go\t1\nb\t5"\n', None, ['"Go', "b"], None),
        ("a.tsv", 'prompt\tn\n"Go" on\t1\nb\t2\n', "csv", [None, "b"], None),
        ("a.csv", 'id,prompt\n1,"Go\n2,b\n3,5"\n', None, ["Go\n2,b\n3,5"], "lines 2 to 4"),
        ("a.csv", 'id,prompt\n1,"Go\n2,b\n3,5"\n', "none", ['"Go', "b", '5"'], None),
        ("a.csv", 'prompt,n\n"Go,1\nb,2\nc,5"\n', None, [None, "b", "c"], None),
        ("a.csv", 'id,prompt\n1,"Go\n2,b\n3,"Two\nlines"\n', None, [None, "b", "Two\nlines"], None),
    ],
)
def test_quotes_that_can_be_read_in_two_ways(read, capsys, name, content, quoting, prompts, noted):
    assert [row.prompt for row in read(name, content, quoting=quoting)] == prompts
    notes = capsys.readouterr().err.splitlines()
    assert [noted in note and "--input-quoting" in note for note in notes] == [True] * bool(noted)


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.text('a"', min_size=1, max_size=3)] * 2), min_size=1, max_size=6))
def test_no_row_of_an_unquoted_tsv_is_swallowed(cells):
    content = "".join(f"{prompt}\t{note}\n" for prompt, note in [("prompt", "note"), *cells]).encode()
    assert [(row.prompt, row.fields["note"]) for row in from_stdin(content, format="tsv", quoting="none")] == cells
    try:
        rows = from_stdin(content, format="tsv")
    except RequestError as error:
        assert "--input-quoting" in str(error)
    else:
        assert len(rows) == sum(each != ('""', '""') for each in cells)


@pytest.mark.parametrize("line", ['a","b', '"a,b', '1,"a""', 'a"\t"b'])
def test_stray_quotes_do_not_have_lines_parsed_again_and_again(monkeypatch, line):
    parsed, reader = [], csv.reader
    monkeypatch.setattr(
        table_records.csv,
        "reader",
        lambda lines, **options: reader((parsed.append(1) or each for each in lines), **options),
    )
    header = "id\tprompt" if "\t" in line else "id,prompt"
    assert len(from_stdin(f"{header}\n".encode() + f"{line}\n".encode() * 1000, format="csv")) == 1000
    assert len(parsed) < 2200


@settings(max_examples=100)
@given(
    st.lists(st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][+-]?[0-9]{1,3})?", fullmatch=True), max_size=3)
)
def test_numbers_come_out_as_they_were_written(numbers):
    line = f'{{"prompt": "1.50", "n": [{", ".join(numbers)}]}}'
    for content in (line, f"[{line}]"):
        assert [json_line(row.fields) for row in from_stdin(content.encode(), format="json")] == [line]


CELLS = st.text('ab 1,;\t|"\\\n[]{}é😀', max_size=12)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(cells, delimiter):
    csv.writer(written := io.StringIO(), delimiter=delimiter).writerows([("prompt", "note"), *cells])
    rows = from_stdin(written.getvalue().encode(), format="csv", quoting="csv" if delimiter == "\t" else None)
    assert [(row.prompt, row.fields["note"]) for row in rows] == cells


VALUES = st.sampled_from([None, -12, [], {"a": [{}, "]}"]}, [["\\"], 1.5]]) | CELLS


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, VALUES), max_size=4), st.sampled_from([None, 1]), st.integers(4, 40))
def test_an_array_is_read_wherever_its_pieces_end(items, indent, piece):
    objects = [{"prompt": prompt, "other": other} for prompt, other in items]
    with mock.patch.object(decoding, "_HEAD", piece), mock.patch.object(json_items, "_FIRST_WINDOW", piece):
        rows = from_stdin(json.dumps(objects, indent=indent).encode(), format="json")
    assert [row.fields for row in rows] == objects


BAD_ITEMS = [
    '{"prompt": x, "tags": ["a", "b", "c"], "turns": [{"prompt": "a"}, {"prompt": "b"}]}',
    '{"prompt": "a]}," "b": 1}',
    '{"prompt": "a",\n}',
    '"a" "b"',
    "12x",
    "[" * 5000 + "]" * 5000,
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.booleans(), CELLS, st.sampled_from(BAD_ITEMS)), max_size=5), st.integers(1, 40))
def test_nothing_inside_a_bad_item_becomes_a_row(items, window):
    sources = [bad if is_bad else json.dumps(prompt) for is_bad, prompt, bad in items]
    with mock.patch.object(json_items, "_FIRST_WINDOW", window):
        rows = from_stdin(f"[{', '.join(sources)}]".encode(), format="json")
    expected = [(is_bad, bad if is_bad else prompt) for is_bad, prompt, bad in items]
    assert [(bool(row.error), row.fields["prompt"]) for row in rows] == expected


def test_the_decoder_is_given_text_in_proportion_to_the_file(monkeypatch):
    sizes, decode = [], json_items._DECODER.raw_decode
    monkeypatch.setattr(json_items._DECODER, "raw_decode", lambda text, at: sizes.append(len(text)) or decode(text, at))
    rows = from_stdin(f'["{"a" * 1_000_000}", {"x," * 1000} "{"a" * 1_000_000}"]'.encode(), format="json")
    assert len(rows) == 1002 and sum(sizes) < 10_000_000


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([b"prompt", b"sep=", *(bytes([each]) for each in b'\0\xff\xfe\n\r "\\,;:[]{}#')])),
    st.sampled_from([None, "json", "jsonl", "csv"]),
)
def test_any_bytes_give_rows_or_a_message(parts, kind):
    try:
        rows = from_stdin(b"".join(parts), format=kind)
    except RequestError as error:
        assert "\n" not in str(error)
    else:
        assert all(row.error or isinstance(row.prompt, str | list) for row in rows)


def test_huge_fields(read, monkeypatch):
    prompt = 'a "b",\n' * 40_000
    assert read("a.csv", 'prompt,n\n"{}",1'.format(prompt.replace('"', '""')))[0].prompt == prompt
    assert read("a.json", json.dumps([prompt]))[0].prompt == prompt
    monkeypatch.setattr(json_items, "MOST_ROW_CHARACTERS", 100_000)
    with pytest.raises(RequestError, match="at or after line 1"):
        read("a.json", json.dumps([prompt]))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.txt", "", "%s\n", ""), ("a.csv", "prompt\n", '"%s"\n', ""), ("a.json", "[", '{"prompt": "%s"},', "]")],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("x" * 8000) * 1000 + end)
    tracemalloc.start()
    try:
        count, (_, peak) = PromptFile(str(tmp_path / name)).count(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 1000 and peak < 2_000_000
