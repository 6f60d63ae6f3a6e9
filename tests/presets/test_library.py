import pytest
from support import ROOT, write_files

from pytest_vllmbench import InputError, Preset
from pytest_vllmbench.presets.flags import from_argv, to_argv
from pytest_vllmbench.presets.library import Library, with_variables
from pytest_vllmbench.presets.lint import absent_flags, dropped_by_vllm, lint, unpinned
from pytest_vllmbench.presets.yamlfile import read_env

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 35))


@pytest.fixture
def load(tmp_path):
    def from_files(text, *overrides, **others):
        write_files(tmp_path, {"p.yaml": text, **{f"{name}.yaml": other for name, other in others.items()}})
        return Library(tmp_path).load("p", overrides)

    return from_files


def test_later_layers_win_maps_merge_and_null_removes(load, tmp_path):
    preset = load(
        "extends: [a, b]\nserver: {dtype: null}",
        "server.speculative-config.num_speculative_tokens=5",
        a="model: m\nlaunch: {image: i}\nserver: {dtype: half, seed: 1, speculative-config: {method: mtp}}",
        b="launch: {url: 'http://h'}\nserver: {seed: 2}",
    )
    assert preset.server == {"seed": 2, "speculative-config": {"method": "mtp", "num_speculative_tokens": 5}}
    assert (preset.launch.kind, preset.launch.image) == ("url", None)
    assert Library(tmp_path).explain("p")["server.seed"] == (2, "b")


def test_false_really_turns_a_flag_off(load):
    preset = load(
        "model: m\nserver: {enable_prefix_caching: false, enforce-eager: true, disable-log-stats: false}"
    )
    assert preset.arguments == ["m", "--no-enable-prefix-caching", "--enforce-eager"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, tmp_path, encoding):
    clean = load(
        "model: m\nserver: {max-model-len: 204800}\nenv: {A: '1', B: 'on', C: '0.10'}\nworkload: {output_tokens: 9}"
    )
    odd = "Model: m\r\nserver:\r\n  MAX_MODEL_LEN: 200K\r\nenv: {A: 1, B: on, C: 0.10}\r\nworkload: {output-tokens: 9}\r\n"
    (tmp_path / "p.yaml").write_bytes(odd.encode(encoding))
    assert Library(tmp_path).load("p") == clean


def test_no_break_spaces_and_a_capital_extension_change_nothing(load, tmp_path):
    text = "model: m\nserver:\n  seed: 1\n"
    clean = load(text)
    (tmp_path / "p.yaml").unlink()
    (tmp_path / "p.YAML").write_text(text.replace(" ", "\xa0"))
    assert (Library(tmp_path).names(), Library(tmp_path).load("p")) == (["p"], clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nsever: {}", "unknown key 'sever'; did you mean 'server'"),
        ("server: {}\nmax-num-seqs: 4", "vLLM's own flags go under `server`"),
        ("model: a\nmodel: b", ":2: 'model' is set twice"),
        ("server: {max_num_seqs: 1, max-num-seqs: 2}", "set twice, in two spellings"),
        ("extends: [p]", r"goes in a cycle \(p -> p\)"),
        ("```yaml\nmodel: m\n```", ":1: .*remove the Markdown fence"),
        ("model: m\nexpect:\n  decode_tps:\n", "decode_tps"),
        ("extends: [nope]", "unknown layer 'nope'"),
        (BOMB, "once aliases are expanded"),
        ("a: &a [*a]", "contains itself"),
        ("#" * (1 << 20) + "\nmodel: m", "over the limit of 1 MiB"),
        ("server:\n\ta: 1", "not tabs"),
        ("expect: {decode_tsp: '> 1'}", "did you mean 'decode_tps'"),
        ("expect: {decode_tps: 50}", "is not a threshold"),
        ("launch: {image: i, url: 'http://h'}", "has both image and url"),
        ("workload: {rounds: 0}", "workload.rounds: must be greater than 0"),
        ("- a", "must hold `key: value` lines"),
        ("model: !!python/object/apply:os.getpid []", "is not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_preset_gets_one_line_that_names_the_file(load, text, message):
    with pytest.raises(InputError, match=rf"p\.yaml.*{message}") as caught:
        load(text)
    assert "\n" not in str(caught.value)


def test_env_files(tmp_path):
    (tmp_path / ".env").write_bytes(b'\xef\xbb\xbf# note\r\nexport A=1\r\nB = "two words" # why\r\nC=\r\n')
    assert read_env(tmp_path / ".env") == {"A": "1", "B": "two words", "C": ""}
    (tmp_path / ".env").write_text("A=1\nA=2\n")
    with pytest.raises(InputError, match="2: 'A' is set twice"):
        read_env(tmp_path / ".env")


def test_variables_are_filled_at_launch_and_a_key_stays_off_the_command_line(load):
    preset = load("model: ${M:-small}\nserver: {api-key: '${KEY}'}")
    filled = with_variables(preset, {"KEY": "abc"})
    assert (filled.arguments, filled.env) == (["small"], {"VLLM_API_KEY": "abc"})
    with pytest.raises(InputError, match="needs the variable KEY"):
        with_variables(preset, {})


def test_an_alias_finds_its_preset(load, tmp_path):
    load("model: m\naliases: [brain]", broken="model: [")
    assert Library(tmp_path).load("brain").name == "p"


def test_what_only_looks_like_a_preset_does_not_break_the_search(tmp_path):
    write_files(tmp_path, {"p.yaml": "model: m", "p.yaml.bak": "", "q.Yaml": "model: m", "folder.yaml/x": ""})
    (tmp_path / "gone.yaml").symlink_to("absent")
    assert Library(tmp_path).names() == ["p"]
    with pytest.raises(InputError, match="unknown preset 'nope'"):
        Library(tmp_path).load("nope")


def test_flags_survive_a_command_line():
    flags = {
        "a": 1,
        "b-config": {"x": [1]},
        "enable-c": False,
        "served-model-name": ["x", "y"],
        "d": "-z",
        "e": -1,
    }
    assert from_argv(["m", *to_argv(flags)]) == (flags, ["m"])


@pytest.mark.parametrize(
    ("keys", "finding"),
    [
        ({"server": {"max-num-seqs": 2}}, "measures the queue"),
        ({"server": {"enforce-eager": True}}, "CUDA graphs off"),
        ({"server": {"gpu-memory-utilization": 0.25}}, "most memory unused"),
        ({"launch": {"image": "vllm/vllm-openai:nightly"}}, "a tag that can move"),
        ({"model": "org/name"}, "not pinned to a commit"),
        ({"env": {"A": "1", "B": "0"}, "requires": {"A": ["B"]}}, "requires B"),
        ({"env": {"A": "1", "B": "1"}, "conflicts": [["A", "B"]]}, "A and B conflict"),
        ({"server": {"mamba-cache-mode": "align"}}, "was removed in 0.35; remove it before you upgrade"),
        (
            {"server": {"mamba-cache-mode": "align"}, "launch": {"image": "vllm/vllm-openai:v0.36.0"}},
            "server.mamba-cache-mode: was removed in 0.35; remove it",
        ),
        ({"server": {"nnodes": 1}, "launch": {"requirements": "vllm==0.11.0"}}, "came after 0.11"),
    ],
)
def test_lint(keys, finding):
    (found,) = lint(Preset(**keys))
    assert finding in found


@pytest.mark.parametrize(
    "launch",
    [{"requirements": "vllm>=0.11"}, {"requirements": "vllm!=0.11.0"}, {"image": "intel/vllm:0.2.0-b2"}],
)
def test_only_a_pin_names_a_release(launch):
    assert absent_flags(Preset(launch=launch, server={"nnodes": 1})) == []


def test_an_open_quote_in_a_hosts_ssh_is_named(tmp_path):
    write_files(tmp_path, {"hosts.yaml": """spark: {ssh: "bench@spark '"}"""})
    with pytest.raises(InputError, match=r"hosts.yaml: spark: ssh: has a quote that is not closed"):
        Library(tmp_path).hosts()


def test_no_shipped_preset_has_a_flag_that_was_removed_and_each_family_says_that_it_is_untried():
    library = Library(ROOT / "suites" / "presets")
    for path in library.folder.rglob("*.yaml"):
        preset = library.load(library.name_of(path))
        assert absent_flags(preset) == []
        assert path.parent.name != "families" or "has not been run on a GPU" in preset.notes


def test_a_false_that_vllm_would_drop_is_linted(tmp_path):
    write_files(tmp_path, {"c.yaml": "model: m\nenable-prefix-caching: false\nenforce-eager: false"})
    assert [finding.partition(":")[0] for finding in dropped_by_vllm(tmp_path / "c.yaml")] == [
        "enable-prefix-caching"
    ]


def test_the_shipped_presets_are_pinned():
    library = Library(ROOT / "suites" / "presets")
    assert [unpinned(library.load(name)) for name in library.names()] == [[], [], []]
