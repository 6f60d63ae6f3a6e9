import pytest

from pytest_vllmbench import InputError
from pytest_vllmbench.importers import rows
from pytest_vllmbench.importers.prompts import read_prompts
from pytest_vllmbench.importers.traces import read_trace

TURNS = '[{"from": "human", "value": "%s"}, {"from": "gpt", "value": "no"}]'
SAME = {
    "plain.txt": "naïve\n\ntwo\n",
    "rows.jsonl": '{"prompt": "naïve"}\n\n{"Prompt": "two"}',
    "rows.csv": 'Prompt,id\n"naïve",1\n\ntwo,2\n',
    "excel.csv": "sep=;\nid;prompt\n1;naïve\n2;two\n;\n",
    "list.json": '["naïve", "two"]',
    "wrapped.json": '{"prompts": [{"text": "naïve"}, {"question": "two"}]}',
    "sharegpt.json": f'[{{"conversations": {TURNS % "naïve"}}}, {{"conversations": {TURNS % "two"}}}]',
    "openai.jsonl": '{"messages": [{"role": "user", "content": "naïve"}]}\n[{"role": "user", "content": "two"}]',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", SAME)
def test_every_format_as_people_save_it(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(SAME[name].replace("\n", "\r\n").encode(encoding))
    assert [prompt.messages for prompt in read_prompts(tmp_path / name)] == [
        [{"role": "user", "content": text}] for text in ("naïve", "two")
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": ', r"p\.jsonl:2: is not valid JSON"),
        ('{"prompt": "a"}\n{"answer": "b"}', r"p\.jsonl:2: has no prompt"),
        ('{"prompt": "a", "prompt": "b"}', "set twice"),
        ('{"prompt": "a", "max_tokens": -1}', "whole number above 0"),
        ("[" * 100_000, "not usable JSON"),
        ('{"prompt": "a", "max_tokens": NaN}', "whole number above 0"),
        ('[{"role": "usr", "content": "a"}]', "role: 'usr' is not known"),
        ('```json\n{"prompt": "a"}\n```', ":1: .*remove the Markdown fence"),
        ('{"prompt": "a"}\n// old', ":2: .*remove the comment"),
        ('{"prompt":\xa0"a"}', "no-break spaces"),
        ("", "is empty"),
        ("\0\0", "is not text"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "p.jsonl")


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(rows.ROWS_LIMIT + 1)
    with pytest.raises(InputError, match="over the limit of 64 MiB"):
        read_prompts(tmp_path / "big.txt")


def test_a_trace_is_sorted_and_starts_at_zero(tmp_path):
    (tmp_path / "t.jsonl").write_text(
        '{"prompt": "b", "timestamp": "2026-01-01T00:00:03Z", "max_tokens": 5}\n'
        '{"prompt": "a", "timestamp": "2026-01-01T00:00:01Z"}\n'
    )
    trace = read_trace(tmp_path / "t.jsonl", speed=2)
    assert [(p.text, p.at, p.output_tokens) for p in trace] == [("a", 0, None), ("b", 1, 5)]


@pytest.mark.parametrize(
    ("name", "text", "unit", "times"),
    [
        ("t.jsonl", '{"prompt": "a", "timestamp": 0}\n{"prompt": "b", "timestamp": 2}', None, [0, 2]),
        ("t.jsonl", '{"prompt": "a", "timestamp": 1767225600000}\n{"prompt": "b", "timestamp": 1767225600250}', None, [0, 0.25]),
        ("t.jsonl", '{"prompt": "a", "timestamp": 0}\n{"prompt": "b", "timestamp": 500}', "ms", [0, 0.5]),
        ("t.csv", "Timestamp,Model,Request tokens,Response tokens\n5,A,9,1\n6,A,9,0\n405,B,9,2", None, [0, 400]),
    ],
    ids=["seconds", "epoch", "given", "burstgpt"],
)  # fmt: skip
def test_the_unit_of_a_trace(tmp_path, name, text, unit, times):
    (tmp_path / name).write_text(text)
    assert [row.at for row in read_trace(tmp_path / name, unit=unit)] == pytest.approx(times)


def test_a_unit_that_could_be_either_is_asked_for(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"prompt": "a", "timestamp": 0}\n{"prompt": "b", "timestamp": 500}')
    with pytest.raises(InputError, match="may be in seconds or in milliseconds"):
        read_trace(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt\na, b", ":2: has more cells"),
        ('prompt\n"a', "is not valid CSV"),
        ("prompt,prompt\na,b", "there twice"),
        ("prompt\n", "is empty"),
    ],
)
def test_a_bad_csv(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "p.csv")


def test_checks_in_a_csv(bench, tmp_path):
    (tmp_path / "c.csv").write_text(
        'prompt,contains,exact,temperature\nTell a story.,"[""""]",,0\nTell more.,,never this,\n'
    )
    assert list(bench().checks(tmp_path / "c.csv").cells.values()) == ["ok", "missed"]
