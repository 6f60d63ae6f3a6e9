"""Launch scripts: as the real bash would run them, or with what cannot be known named."""

import random
import runpy
import subprocess
from pathlib import Path

import pytest
from support import USERS_ENV, said, write_files

from pytest_vllmbench import InputError
from pytest_vllmbench.importers.setups.detect import Given, import_file
from pytest_vllmbench.presets.flags import from_argv
from pytest_vllmbench.presets.library import Library

Writer = runpy.run_path(Path(__file__).with_name("launch_scripts.py"))["Writer"]
PROGRAMS = {
    "bin/vllm": '#!/bin/sh\nprintf "%s\\0" "$@" > "$SEEN/argv"\nenv -0 > "$SEEN/env"\n',
    "bin/probe": '#!/bin/sh\necho "p$PROBE"\nexit "$PROBE"\n',
}


@pytest.fixture
def script(tmp_path):
    def imported(text, *arguments, variables=None, name="start.sh", **env):
        write_files(tmp_path, {name: text})
        draft = import_file(tmp_path / name, variables or {}, given=Given(arguments, env, root=tmp_path))
        return draft.finished(name), draft.unknown

    return imported


def under_bash(folder, arguments, env):
    outer = {"PATH": f"{folder}/bin:/usr/bin:/bin", "SEEN": str(folder)} | env
    (folder / "argv").unlink(missing_ok=True)
    subprocess.run(
        ["bash", folder / "start.sh", *arguments], cwd=folder, env=outer, capture_output=True, timeout=20
    )
    flags, positional = from_argv((folder / "argv").read_text().split("\0")[1:-1])
    seen = dict(entry.split("=", 1) for entry in (folder / "env").read_text().split("\0")[:-1])
    return (
        positional,
        flags,
        {n: v for n, v in seen.items() if n not in ("PATH", "SEEN", "PROBE", "PWD", "SHLVL", "_")},
    )


def test_an_import_is_what_bash_starts_or_says_that_it_does_not_know(tmp_path, script):
    """VLLMBENCH_TEST_SCRIPTS sets how many."""
    write_files(tmp_path, PROGRAMS)
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    count, settled = int(USERS_ENV.get("VLLMBENCH_TEST_SCRIPTS", 200)), 0
    for seed in range(count):
        writer = Writer(rng := random.Random(seed))
        text, arguments = writer.script(), rng.sample(["x", "y z", "7"], rng.randrange(3))
        env = {name: rng.choice(["x", "y", ""]) for name in rng.sample("ABC", rng.randrange(2))}
        (tmp_path / "more.env").unlink(missing_ok=True)
        write_files(tmp_path, writer.files)
        preset, notes = script(text, *arguments, **env)
        if "unsettled" in preset:
            continue
        settled += 1
        for answer in "01" if "probe" in text + str(writer.files) else "0":
            ours = [preset["model"]], preset.get("server", {}), preset.get("env", {})
            assert ours == under_bash(tmp_path, arguments, env | {"PROBE": answer}), (
                seed,
                text,
                arguments,
                env,
                notes,
            )
    assert settled > 0.6 * count


def test_what_only_the_host_knows_is_unknown_and_nothing_boots_until_it_is_settled(project, cli):
    text = 'if nvidia-smi -L | grep -q H100; then Q="--quantization fp8"; fi\nvllm serve tiny $Q --seed $(date +%s) --port $(shuf -i 1-9 -n1)'
    write_files(project.path, {"start.sh": text})
    assert "will not boot until" in cli("preset", "import", "start.sh", "--name", "lab")[1]
    preset = Library(project.path / "suites/presets").load("lab")
    assert (preset.server, len(preset.unsettled)) == ({"seed": "<unknown>", "quantization": "<unknown>"}, 2)
    project.preset(extends=["lab"])
    assert cli("preset", "validate", "p")[0] == 1
    assert "server.quantization depends on `nvidia-smi -L | grep -q H100`" in said(project.run("-k", "speed"))
    assert project.boots == []
    project.preset(extends=["lab"], unsettled=[], server={"seed": 1})
    assert "server.quantization: is <unknown>" in cli("preset", "validate", "p")[1]
    project.preset(extends=["lab"], unsettled=[], server={"seed": 1, "quantization": "fp8"})
    assert project.run("-k", "speed").ret == 0


def test_the_chores_of_a_script_get_no_note(script):
    preset, notes = script("""#!/bin/bash
set -euo pipefail
log() { echo "[$(date)] $*" | tee -a run.log; }
cd "$(dirname "${BASH_SOURCE[0]}")"
command -v vllm > /dev/null || { log "no vllm"; exit 1; }
if pgrep -f "vllm serve"; then pkill -f "vllm serve"; sleep 2; fi
export LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH
source .venv/bin/activate
nohup vllm serve ~/m --chat-template ./chat.jinja > "log-$(date +%s)" 2>&1 &
until curl -sf localhost:8000/health; do sleep 1; done
""")
    assert notes == []
    assert (preset["model"], preset["server"]) == ("${HOME}/m", {"chat-template": "./chat.jinja"})
    assert preset["env"] == {
        "LD_LIBRARY_PATH": "/opt/lib:${LD_LIBRARY_PATH:-}",
        "PATH": "./.venv/bin:${PATH}",
    }


def test_a_script_that_needs_an_argument_asks_for_it(script, pytester, cli):
    text = '#!/bin/sh\ncase "$1" in big) L=9 ;; small) L=1 ;; *) exit 1 ;; esac\nvllm serve "$M" --max-model-len $L'
    assert "give the script's arguments after --" in script(text)[0]["unsettled"][0]
    (pytester.path / "s.sh").write_text(text)
    assert (
        "model: m\nserver:\n  max-model-len: 1\n"
        in cli("preset", "import", "s.sh", "--env", "M=m", "--", "small")[1]
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("source /nonexistent/vars\nvllm serve m", "reads its variables from /nonexistent/vars"),
        ("export $(grep -v '#' .env | xargs)\nvllm serve m", "takes variables from"),
        ("#!/bin/bash\nvllm serve m \\\n # --a \\\n --enforce-eager", "no backslash"),
        ("vllm serve m &\nvllm serve other", "several servers"),
        ("docker exec box vllm serve m", "runs under `docker`"),
        (
            "echo 'seed: 1' > c.yaml; sed -i s/1/2/ c.yaml; vllm serve m --config c.yaml",
            "what `sed` does to it",
        ),
        ("vllm serve m $(cat /nonexistent/flags)", "more flags may come from"),
    ],
    ids=["source", "export", "backslash", "two", "exec", "edited", "flags"],
)
def test_what_cannot_be_followed_is_unsettled(script, text, reason):
    assert reason in "\n".join(script(text)[0]["unsettled"])


def test_a_script_that_never_ends_is_refused_or_unsettled(script):
    with pytest.raises(InputError, match="nested too deeply"):
        script("f() { f; }; f; vllm serve m")
    with pytest.raises(InputError, match="grows past 1 MiB"):
        script("A=x; while true; do A=$A$A; done; vllm serve m")


def test_a_script_that_gives_up_without_its_model_is_followed_past_that(script):
    preset, notes = script('#!/bin/sh\n[ -d models/m ] || exit 1\nvllm serve ./models/m --seed "${S:-3}"')
    assert (preset["model"], preset["server"], notes) == ("./models/m", {"seed": 3}, [])


def test_a_recipe_keeps_its_volumes_and_any_key_that_is_not_read_is_unsettled(script):
    text = "model: m\nruntime: vllm\ncontainer: i\nvolumes: [/srv/m:/model:ro]\npatches: [a.sh]\n"
    preset = script(text, name="recipe.yaml")[0]
    assert preset["launch"]["volumes"] == ["/srv/m:/model:ro"]
    assert preset["unsettled"] == ["the recipe's `patches` may change the server, and is not followed"]


def test_a_no_break_space_after_a_flag_is_named(script):
    with pytest.raises(InputError, match="no-break space in '--seed"):
        script("#!/bin/sh\nvllm serve m --seed\xa01")
