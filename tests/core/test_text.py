import pytest

import tl_jacobian as tj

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


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", CLEAN.encode("utf-16"), "UTF-16"),
        ("a.txt", "plain".encode("utf-16-le"), "UTF-16"),
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"one\ntwo", "CSV"),
        ("a.txt", b'id,text\n1,"The cat"', "CSV header"),
        ("a.txt", b",text\n0,The cat", "CSV header"),
        ("a.txt", b"prompt\nThe cat", "CSV header"),
        ("a.txt", b'[\n"The cat",\n"A dog"\n]', "JSON"),
        ("a.txt", b'{"text": "The cat"}\n{"text": "A dog"}', "JSON"),
        ("a.txt", b" \n\n", "no prompts"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        tj.read_prompts_file(tmp_path / name)


def test_the_sample_passages_are_distinct():
    assert len(set(tj.sample_passages())) == 64
