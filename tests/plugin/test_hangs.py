"""Waits that must end, and input or disks that must give a message."""

import socket
import threading
import time
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from support import said, summed_up, write_files

from pytest_vllmbench.client.control import Control
from pytest_vllmbench.errors import NotApplicable, ServerError
from pytest_vllmbench.records.raw import Endpoint


@pytest.mark.parametrize("tpot", [0.0005, 0.25], ids=["streaming", "waiting"])
def test_pytest_timeout_ends_a_test_inside_the_client(project, tpot):
    project.use_exact_clock(False)
    project.preset(script={"tpot": tpot}, server={"max-model-len": 50_000})
    ini = project.path / "pytest.ini"
    ini.write_text(ini.read_text().replace(" -p no:timeout", ""))
    project.suite(f"""
import pytest

@pytest.mark.timeout(0.7, func_only=True)
def test_slow(vllm_bench):
    vllm_bench.throughput(prompts=["Tell a story."], output_tokens={int(3 / tpot)}, rounds=1, warmup=0)
""")
    result = project.run()
    assert (result.ret, "Timeout (>0.7s)" in project.latest.cases[0].message) == (1, True)


@pytest.mark.parametrize(
    "head",
    [b"HTTP/1.1 200 OK\r\nx: ", b"HTTP/1.1 200 OK\r\ncontent-length: 9999\r\n\r\n"],
    ids=["header", "body"],
)
def test_an_answer_that_trickles_has_a_deadline(cleanup, head):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def trickle():
        with suppress(OSError), listener.accept()[0] as client:
            for piece in [head, *[b" "] * 100]:
                client.sendall(piece)
                time.sleep(0.05)

    threading.Thread(target=trickle, daemon=True).start()
    control = Control(Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", {}, 0.4, 0.4))
    with pytest.raises(ServerError, match=r"did not answer within 0\.4 s"):
        control.models()


def test_a_tokenizer_that_gives_no_tokens_is_named(bench, monkeypatch):
    ready = bench()
    monkeypatch.setattr(Control, "call", lambda *_, **__: {"count": 3})
    with pytest.raises(NotApplicable, match="answers with no `tokens`"):
        ready.throughput(prompt_tokens=77)


def test_half_an_emoji_and_a_control_character_are_named(project):
    write_files(
        project.path,
        {"cut.jsonl": r'{"prompt": "Hi \ud83d"}', "bell.jsonl": r'{"prompt": "Hi", "class": "a\u0007"}'},
    )
    project.suite(r"""
import pytest

@pytest.mark.parametrize("prompts", ["cut.jsonl", ["Hi \ud83d"], "bell.jsonl"])
def test_prompts(vllm_bench, prompts):
    vllm_bench.realistic(prompts=prompts)
""")
    output = said(project.run("--junitxml=junit.xml"))
    for message in (
        "cut.jsonl:1: holds half of an emoji",
        "prompts: holds half of an emoji",
        "bell.jsonl:1: class: ",
    ):
        assert message in output
    assert "Traceback" not in output
    assert len(ElementTree.parse(project.path / "junit.xml").findall(".//failure")) == 3


def test_a_folder_that_cannot_be_written_to_is_refused_before_a_boot(project, cli):
    (project.path / ".vllmbench").write_text("")  # root may write anywhere, except below a file
    result = project.run()
    assert (result.ret, project.boots) == (4, [])
    assert "name another folder with -o vllmbench_results=FOLDER" in said(result)
    assert "cannot be written to" in cli("preflight", "p")[1]


def test_a_full_disk_never_ends_in_pass(project):
    project.record("-k", "speed")
    result = project.run("-k", "speed", "--junitxml=/dev/full")
    assert (result.ret, summed_up(result).split(".")[0]) == (1, "p: failed")
    assert "vllmbench why" not in summed_up(result)  # no setting of the server explains it
    assert "No space left on device" in said(result)
    assert "Traceback" not in said(result)
