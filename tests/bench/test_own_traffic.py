"""What a call or a prompt's row says about its requests reaches the server, and the workload."""

import base64
import inspect
import io
import json

import pytest
from PIL import Image
from support import journal_entries

from pytest_vllmbench import Bench, InputError
from pytest_vllmbench.errors import NotApplicable

FLAGS = {"lora-modules": "my-lora=/x", "enable-auto-tool-choice": True, "max-model-len": 1 << 20}
TOOL = {"name": "get_weather", "parameters": {"type": "object"}}


@pytest.fixture
def served(bench, tmp_path):
    """A bench, and a function that gives the last body that its server got."""
    return bench(FLAGS, journal=f"{tmp_path}/j"), lambda: journal_entries(tmp_path / "j", "body")[-1]["body"]


def test_each_call_takes_the_overrides():
    calls = {name for name in dir(Bench) if not name.startswith("_")} - {"record", "boot_log"}
    assert all("overrides" in inspect.signature(getattr(Bench, name)).parameters for name in calls)


@pytest.mark.parametrize("call", ["throughput", "realistic", "outputs", "canaries", "tool_calls"])
def test_overrides_hold_for_one_call_and_are_part_of_its_workload(served, call):
    bench, last = served
    run = getattr(bench, call)(sampling={"temperature": 0.7}, model="my-lora", extra_body={"priority": 1})
    assert {"temperature": 0.7, "top_p": 1, "model": "my-lora", "priority": 1}.items() <= last().items()
    plain = getattr(bench, call)()
    assert (last()["temperature"], last()["model"], "priority" in last()) == (0, "tiny", False)
    workloads = run.measurement.workload, plain.measurement.workload
    assert {key for key in workloads[0] if workloads[0][key] != workloads[1].get(key)} == {
        "sampling",
        "model",
        "extra_body",
    }


def test_the_audit_scores_a_lora_with_that_lora(served, tmp_path):
    served[0].audit(["alone"], model="my-lora")
    assert {entry["body"]["model"] for entry in journal_entries(tmp_path / "j", "body")[1:]} == {"my-lora"}
    run = served[0].audit(["alone"], sampling={"temperature": 1})
    assert [finding.code for finding in run.findings] == ["not_sent"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sampling": {"temprature": 1}}, "unknown key 'sampling.temprature'; did you mean 'temperature'"),
        ({"extra_body": {"chat_template_kwargs": "x"}}, "chat_template_kwargs must be a map"),
        ({"prompts": [{"prompt": "a", "extra_body": {"model": ["x"]}}]}, "model: must be text"),
        ({"sampling": 0.7}, "take a dict"),
        ({"model": "my-lor"}, "the server has no 'my-lor'; did you mean 'my-lora'"),
        ({"images": ["0x5"]}, "each side must be from 1 to 8192"),
        ({"images": ["none.png"]}, "No such file"),
        ({"images": ["j"]}, "it is no image"),
        (
            {"prompts": [{"prompt": "a", "temperature": "hot"}]},
            r"prompts\[0\]: temperature: must be a valid number",
        ),
        ({"prompts": [{"prompt": "a", "tools": "some"}]}, "tools: must be a list"),
        ({"prompts": [{"prompt": "a", "extra_body": {"n": 2}}]}, "extra_body.n: is set by the test"),
    ],
)
def test_bad_input_is_named(served, given, words):
    with pytest.raises(InputError, match=words):
        served[0].throughput(**given)


def test_an_unknown_argument_is_still_refused(served):
    with pytest.raises(TypeError, match="did you mean 'sampling'"):
        served[0].throughput(samplng={})


def test_a_row_is_sent_whole_and_its_other_keys_are_named_once(served):
    bench, last = served
    schema = {"type": "json_object"}
    row = {
        "prompt": "Weather in Oslo?",
        "System": "Be brief.",
        "temperature": 0.5,
        "model": "my-lora",
        "id": 1,
    }
    row |= {"tools": json.dumps([TOOL]), "response_format": schema, "colour": "red"}
    run = bench.throughput(prompts=[row, row], sampling={"temperature": 1, "top_k": 5})
    assert last()["messages"][0] == {"role": "system", "content": "Be brief."}
    assert last()["tools"] == [{"type": "function", "function": TOOL}]
    assert {
        "temperature": 0.5,
        "top_k": 5,
        "model": "my-lora",
        "response_format": schema,
    }.items() <= last().items()
    assert [f.message for f in run.findings if f.code == "not_sent"] == [
        "the prompts' rows have keys that are not sent: colour"
    ]
    other = bench.throughput(
        prompts=[row | {"temperature": 0.6}] * 2, sampling={"temperature": 1, "top_k": 5}
    )
    assert other.measurement.workload != run.measurement.workload
    bench.conversations(2, 1, prompts=[{"prompt": "Hi", "model": "my-lora"}])
    assert (last()["model"], len(last()["messages"])) == ("my-lora", 3)
    with pytest.raises(NotApplicable, match="needs the chat API"):
        bench.throughput(prompts=[row], api="completions")


def test_a_log_of_another_model_is_replayed_on_this_one(served):
    bench, last = served
    run = bench.throughput(prompts=[{"custom_id": "1", "body": {"model": "gpt-x", "prompt": "Hi"}}])
    assert last()["model"] == "tiny" and "model 'gpt-x', which the server does not have" in str(run.findings)
    assert run.measurement.workload == bench.throughput(prompts=["Hi"]).measurement.workload
    in_vain = {"prompt": "Hi", "model": "tiny", "temperature": 0, "tools": [], "tool_choice": "auto"}
    assert run.measurement.workload == bench.throughput(prompts=[in_vain]).measurement.workload


def test_images_come_from_files_or_are_made_and_are_new_to_the_server(served, tmp_path):
    bench, last = served
    (tmp_path / "sub").mkdir()
    Image.new("RGB", (3, 2)).save(tmp_path / "sub" / "a.png")
    (tmp_path / "sub" / "rows.jsonl").write_text('{"prompt": "What is it?", "images": ["a.png", "64x48"]}')

    def sizes():
        urls = [part["image_url"]["url"] for part in last()["messages"][0]["content"][:-1]]
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls]

    bench.throughput(prompts="sub/rows.jsonl", rounds=3)
    assert sizes() == [(3, 2), (64, 48)]
    bodies = [entry["body"] for entry in journal_entries(tmp_path / "j", "body")[1:]]
    assert len({body["messages"][0]["content"][0]["uuid"] for body in bodies}) == len(bodies) == 4
    bench.throughput(images=["20x10"])
    assert sizes() == [(20, 10)]
