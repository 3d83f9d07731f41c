import codecs

import pytest

from orchestrator.config.files import dump_config, load_config, parse_overrides, shipped_configs
from orchestrator.errors import ConfigError

CLEAN = "# Größe\ndata:\n  source: digits\nobjective: {l2: 0.002}\ntrain:\n  epochs: 10\n"


def load(*words):
    return load_config({"data.source": "digits"}, parse_overrides(words))


def from_bytes(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    return load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CLEAN.replace("0.002", "2e-3").encode(),
        CLEAN.replace("0.002", "'2E-3'").encode(),
        CLEAN.replace("10", "010").encode(),
        CLEAN.replace("10", "1e1").encode(),
        f"---\n{CLEAN}cluster:\n".encode(),
        b'{"data": {"source": "digits"}, "objective.l2": 0.002, "train.epochs": 10}',
    ],
)
def test_ordinary_variants_read_as_the_clean_file(tmp_path, content):
    assert from_bytes(tmp_path, content) == from_bytes(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("  epochs", "\tepochs"), "line 6 is not valid YAML"),
        (CLEAN + "train: {lr: 1}\n", "duplicate key"),
        (CLEAN.replace("0.002", "0,002"), "Unknown key"),
        (CLEAN + "  lr: 0,01\n", "train.lr='0,01'"),
        ("a,b\n1,2\n", "If it is data"),
        ("", "data.source is not set"),
        ("seed: !!python/name:os.getcwd\n", "not valid YAML"),
        ("seed: " + "[" * 5000, "nests deeper|not valid YAML"),
        ("#" * 300_000, "over 256 KiB"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "over 50,000 values",
        ),
    ],
    ids=lambda text: text[-20:],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        from_bytes(tmp_path, text.encode())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ensemble.sise=3", "Did you mean 'ensemble.size'"),
        ("lr=0.1", "Did you mean 'train.lr'"),
        ("trian.epochs=1", "Did you mean 'train.epochs'"),
        ("objective.diversity=1.5", "objective.diversity=1.5: should be less than or equal to 1"),
        ("train.lr=.nan", "finite"),
        ("train.epochs=true", "must be a number"),
        ("train.epochs=2.5", "train.epochs=2.5"),
        ("train.optimizer=lion", "'sgd', 'adam' or 'adamw'"),
        ("ensemble.size=5000", "1024"),
        ("cluster.workers=5", "every worker needs a member"),
        ("objective.diversity=1 objective.label_smoothing=0.1", "at most 0.9"),
        ("train.weight_decay=0.1", "needs optimizer=adamw"),
        ("ensemble.size=2 ensemble.members=[{count:\t3}]", "adds up to 3"),
        ("epochs", "key=value"),
    ],
)
def test_a_wrong_value_gets_one_line(words, cause):
    with pytest.raises(ConfigError, match=cause) as failure:
        load(*words.split(" "))
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_accented_word_is_read_exactly(tmp_path, encoding):
    for word in ("Größe", "preço", "£"):
        content = f"data:\n  source: digits\n  target: {word}\n".encode(encoding)
        assert from_bytes(tmp_path, content).data.target == word


def test_overrides_keep_text_as_text():
    config = load(
        "data.target=price: net #1", "tracking.uri=none", "ensemble.model_args.hidden=[5]"
    )
    assert (config.data.target, config.tracking.uri) == ("price: net #1", "none")
    assert config.ensemble.model_args == {"hidden": [5]}


def test_a_written_config_reads_back_without_its_password(tmp_path):
    config = load("objective.l2=1e-7", "data.target='007'", "tracking.uri=http://me:secret@host")
    again = from_bytes(tmp_path, dump_config(config).encode())
    assert again.tracking.uri == "http://me@host"
    assert (again.data, again.objective) == (config.data, config.objective)


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "table.csv").touch()
    config = from_bytes(tmp_path, b"data: {source: table.csv}")
    assert config.data.source == str(tmp_path / "table.csv")


@pytest.mark.parametrize("file", sorted(shipped_configs().glob("*.yaml")), ids=lambda f: f.stem)
def test_shipped_configs_load_by_name(file):
    assert load_config(file.stem) == load_config(file)


DOUBLING = ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60))]


@pytest.mark.parametrize(
    "entries",
    [DOUBLING, ["a: &a {<<: *a}"], [f"a: &a {'x' * 5000}", f"b: [{'*a,' * 500}]"]],
    ids=["doubling", "itself", "long text"],
)
def test_aliases_that_expand_too_far_are_refused(tmp_path, entries):
    with pytest.raises(ConfigError, match="aliases and merge keys are expanded"):
        from_bytes(tmp_path, "\n".join(entries).encode())
    with pytest.raises(ConfigError, match="aliases and merge keys are expanded"):
        load(f"ensemble.model_args={{{', '.join(entries)}}}")


def test_ordinary_anchors_and_merge_keys_work(tmp_path):
    text = b"""
    data: {source: digits}
    ensemble:
      members:
        - &small {count: 2, model_args: {hidden: [8]}}
        - {<<: *small, count: 3}
    """
    members = from_bytes(tmp_path, text).ensemble.members
    assert [(m.count, m.model_args) for m in members] == [(n, {"hidden": [8]}) for n in (2, 3)]


@pytest.mark.parametrize("key", ["train.epochs=", "train=", "tracking.uri=[", "data.source ", ""])
def test_errors_show_no_password(key):
    with pytest.raises(ConfigError) as failure:
        load(f"{key}s3://key:{'hunter2/' * 20}@bucket")
    assert "hunter2" not in str(failure.value)
