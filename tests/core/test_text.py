import json

import pandas as pd
import pytest

import tl_jacobian as tj

pytestmark = pytest.mark.any_host

LINES = [
    "The cat sat, and waited.",
    "Привет, мой café",
    "猫が座った\u2028そして",
    '"Yes," she said',
    "[1] is a reference",
]
CLEAN = "\n".join(LINES)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN + "\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("é", "e\u0301"),
        "\n\n" + CLEAN.replace("\n", " \t\n \n"),
        CLEAN.replace("\n", "\n\ufeff"),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, content):
    path = tmp_path / "prompts.txt"
    path.write_bytes(content.encode())
    assert tj.read_prompts_file(path) == LINES


@pytest.mark.parametrize("lines", [["1,2,3,4", "2,4,6,8"], ["你好,世界", "天气"], ["text", "more"], ["[1, 2]"]])
def test_plain_lines_are_never_taken_for_another_format(tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    assert tj.read_prompts_file(tmp_path / "a.txt") == lines


TEXTS = ["Q: Why?\n\nA: ", "NA", "007", ' "Yes," she said\r\nand\tleft', "cafe\u0301\u2028猫", "long " * 30_000]
RECORDS = [{"id": number, "prompt": text} for number, text in enumerate([*TEXTS, ""])]
LABELLED = [record | {"label": "yes"} for record in RECORDS]
SHAPES = {
    "strings.json": (json.dumps(["", *TEXTS]), None),
    "records.json": (json.dumps([*RECORDS, {"id": 9, "prompt": None}], indent=1), None),
    "labelled.JSON": (json.dumps(LABELLED), "prompt"),
    "wrapped.json": (json.dumps({"name": "set", "seeds": [1], "items": RECORDS}), None),
    "keywords.json": (json.dumps({"keywords": ["a"], "items": LABELLED}), "prompt"),
    "splits.json": (json.dumps({"train": ["other"], "test": TEXTS}), "test"),
    "nested.json": (json.dumps([{"rewrite": record} for record in LABELLED]), "rewrite.prompt"),
    "strings.jsonl": ("\n".join(map(json.dumps, TEXTS)), None),
    "records.jsonl": ("\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS), None),
    "indexed.csv": (pd.DataFrame({"prompt": TEXTS}).to_csv(), None),
    "excel.csv": ("\ufeff" + pd.DataFrame(LABELLED).to_csv(index=False, lineterminator="\r\n") + ",,\r\n", "prompt"),
    "table.tsv": (pd.DataFrame(LABELLED).to_csv(sep="\t", index=False), "prompt"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_structured_files_give_their_text_exactly(tmp_path, name):
    content, field = SHAPES[name]
    (tmp_path / name).write_bytes(content.encode())
    assert tj.read_prompts_file(tmp_path / name, field) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "field", "cause"),
    [
        ("a.txt", CLEAN.encode("utf-16"), None, "UTF-16"),
        ("a.txt", "plain".encode("utf-16-le"), None, "UTF-16"),
        ("a.csv", "café au lait".encode("cp1252"), None, "not UTF-8"),
        ("a.txt", b" \n\n", None, "no prompts"),
        ("a.txt", b"The cat", "text", "has no fields"),
        ("a.xlsx", b"PK", None, "XLSX"),
        ("a.csv", b"id,text\n1,The cat", None, "several fields hold text: 'id', 'text'"),
        ("a.csv", b"id,text\n1,The cat", "prompt", "Choose from 'id', 'text'"),
        ("a.csv", b"text\nThe cat\nYes, it sat", None, "line 3 has 2 cells"),
        ("a.csv", b'text\n"The cat\nA dog', None, "cannot be read"),
        ("a.csv", b"id;text\n1;The cat", None, "first row is 'id;text'"),
        ("a.csv", b"The cat sat\nA dog ran", None, "Start with a header"),
        ("a.csv", b"text,text\na,b", "text", "several columns"),
        ("a.csv", b"text\n", None, "no prompts"),
        ("a.tsv", b'text\n"Yes," she said', None, "line 2 cannot be read"),
        ("a.json", b'{"text": "a"}\n{"text": "b"}', None, "name it .jsonl"),
        ("a.json", b'{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "text", "'a.text', 'b.text'"),
        ("a.json", b'["a", 7]', None, "entry 2 has 7"),
        ("a.json", b'["a"]', "text", "needs none"),
        ("a.json", b"[[1, 2]]", None, "list of strings"),
        ("a.jsonl", b'{"text": "a"}\n{"txet": "b"}', "text", "entry 2 has no 'text'"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text', None, "line 3"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, name, content, field, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        tj.read_prompts_file(tmp_path / name, field)


def test_the_sample_passages_are_distinct():
    assert len(set(tj.sample_passages())) == 64
