import pytest

from pytest_vllmbench import InputError
from pytest_vllmbench.importers import rows
from pytest_vllmbench.importers.prompts import read_prompts, read_trace

TURNS = '[{"from": "human", "value": "%s"}, {"from": "gpt", "value": "no"}]'
SAME = {
    "plain.txt": "naïve\n\ntwo\n",
    "rows.jsonl": '{"prompt": "naïve"}\n\n{"Prompt": "two"}',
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
