"""The files that the arguments name are stored as settings, and never as keys or data."""

import json
import os
import threading
from pathlib import Path

import pytest
import yaml
from launching import cli, cli_json, script, torchrun
from made_up import MadeUp

import distlog
from distlog.events.setup import Configuration
from distlog.integrations.process import configuration
from distlog.store import files

FORMATS = {
    "a.toml": '# é\nname = "tiny"\n[optim]\n\tlr = 1e-3\nbetas = [0.9, 0.99]\n',
    "a.YML": "# é\nname: tiny\noptim:\n  lr: 1e-3\n  betas:\n  - 0.9\n  - 0.99\n",
    "a.json": '{\n\t"name": "tiny",\n\t"optim": {"lr": 0.001, "betas": [0.9, 0.99]}\n}\n',
}
SETTINGS = {"name": "tiny", "optim.lr": 0.001, "optim.betas": "[0.9, 0.99]"}
SECRET = "Zq8vT3kLw9Xb"


def found(*arguments):
    return list(configuration.configurations(os.getcwd(), list(arguments)))


def stored(name, content, option="--config"):
    text = content if isinstance(content, str) else json.dumps(content)
    Path(name).write_text(text)
    [event] = found(option, name)
    return event.left_out or event.settings


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_format_gives_the_same_settings_however_it_was_saved(name, encoding):
    Path(name).write_text(FORMATS[name], encoding, newline="\r\n")
    assert found(name)[0].settings == SETTINGS


def test_ini_ignores_the_case_of_keys_and_keeps_percent_signs():
    text = "[DEFAULT]\nSeed = 1\n[optim]\nlr:\t0.1\nwarmup = 5%\n"
    assert stored("a.ini", text) == {"DEFAULT.seed": "1", "optim.lr": "0.1", "optim.warmup": "5%"}


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("--config lr=1/a.toml", "--config"),
        ("--job.file=lr=1/a.toml", "--job.file"),
        ("+base=lr=1/a.toml", "+base"),
        ("-c missing.yaml lr=1/a.toml", "-c"),
        ("--all=missing.yaml,lr=1/a.toml", "--all"),
        ("-u train.py lr=1/a.toml --out results.json", ""),
    ],
)
def test_each_way_to_name_a_file(arguments, option):
    Path("lr=1").mkdir()
    Path("lr=1/a.toml").write_text(FORMATS["a.toml"])
    assert [(e.option, e.settings) for e in found(*arguments.split())] == [(option, SETTINGS)]


def test_yaml_anchors_are_resolved_and_no_tag_runs_code(monkeypatch):
    monkeypatch.setitem(yaml.SafeLoader.yaml_constructors, "!ref", lambda *_: pytest.fail("ran"))
    text = """
        base: &base {lr: 0.1, on: yes}
        head: {<<: *base, lr: 0.2}
        out: !ref <folder>/x
        made: !!python/object/apply:os.mkdir [made]
    """
    assert stored("a.yaml", text) == {
        "base.lr": 0.1,
        "base.on": True,
        "head.lr": 0.2,
        "head.on": True,
        "out": "!ref <folder>/x",
        "made.(tag)": "python/object/apply:os.mkdir",
        "made.(items)": '["made"]',
    }
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "secret",
    [
        {"wandb": {"api_key": SECRET}},
        {"secrets": {"db": SECRET}},
        {"openai_key": SECRET},
        {"db": f"postgres://me:{SECRET}@db/x"},
        {"shards": [f"https://store/x?sig={SECRET}"]},
        {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
        {"command": ["sync", "--password", SECRET]},
        {"hook": f"sync --token={SECRET}"},
        {"slack_webhook": f"https://hooks/{SECRET}"},
    ],
)
def test_secrets_are_removed_and_their_lookalikes_kept(secret):
    plain = {"pad_token": "<pad>", "max_tokens": 4096, "image_key": "pixel_values"}
    settings = stored("token_classification.json", secret | plain)
    assert SECRET not in str(settings) and settings.items() > plain.items()


@pytest.mark.parametrize(
    ("option", "name", "content", "kind"),
    [
        ("--gcp", "p-1.json", {"private_key": "x", "client_email": "y", "type": "z"}, "keys"),
        ("--cluster", "a.yaml", {"clusters": [], "users": [], "kind": "Config"}, "keys"),
        ("--config", "secrets.toml", 'db = "x"', "keys"),
        ("--credentials", "a.json", {"a": "x"}, "keys"),
        ("--gcp", "my-key.json", {"a": "x"}, "keys"),
        ("--config", ".env.yaml", "a: x", "keys"),
        ("--config", "a.json", {"api_key": SECRET}, "keys"),
        ("--model", "tokenizer.json", {"version": "1"}, "data"),
        ("--model", "a.json", {"weight_map": {"w": "1.bin"}}, "data"),
        ("--words", "a.json", {f"w{number}": number for number in range(30)}, "data"),
        ("--train_file", "a.json", {"text": ["x"]}, "data"),
        ("--from", "a.json", [{"text": "x"}], "data"),
    ],
)
def test_keys_and_data_are_left_out(option, name, content, kind):
    assert stored(name, content, option).endswith(kind)


def test_an_empty_file_has_no_settings():
    assert stored("a.yaml", "# nothing yet") == stored("a.toml", "") == {}


def test_a_table_inside_a_configuration_is_only_counted():
    shots = [{"text": "a sentence of a data set"}] * 3
    settings = stored("a.json", {"shots": shots, "layers": [{"dim": 8}]}, "--data-config")
    assert settings["shots"].startswith("<3 entries") and settings["layers.0.dim"] == 8


def test_what_cannot_be_stored_has_a_reason_that_quotes_nothing():
    assert stored("a.yaml", f"a:\n\tpassword: {SECRET}") == "it is not valid YAML (line 2)"
    assert stored("a.yaml", "a: &a [*a]") == "it is not valid YAML"
    assert stored("a.json", "[" * 50_000) == "it is not valid JSON"
    assert stored("a.toml", "#" * 70_000) == "it is larger than 64 KiB"
    doubling = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    assert stored("a.yaml", "a0: &a0 {x: 1}\n" + doubling) == "it has more than 5,000 values"
    os.mkfifo("pipe.json")
    assert found("pipe.json")[0].left_out == "it cannot be read (Not a regular file)"


def test_a_frozen_disk_is_given_up_on(monkeypatch):
    thawed = threading.Event()

    def frozen(path):
        thawed.wait()
        raise OSError

    monkeypatch.setattr(files, "open_regular", frozen)
    monkeypatch.setattr(configuration, "_PATIENCE_SECONDS", 0.01)
    assert stored("a.json", {}) == "its disk did not answer"
    thawed.set()


def test_diff_pairs_the_files_and_shows_no_port():
    def run(path, port, lr, **more):
        made = MadeUp()
        settings = {
            "lr": lr,
            "master_port": port,
            "init": f"tcp://a:{port}",
            "rdzv_endpoint": f"a:{port}",
        }
        settings |= {"image": f"torch:{port}", "support": port}
        made.add(Configuration(option="-c", path=path, settings=settings), ranks=[0])
        made.add(Configuration(option="--ds", path="ds.json", **more), ranks=[0])
        return made.load().path

    a, b = run("a.yaml", 29500, 0.1), run("b.yaml", 29501, 0.2, left_out="it is not valid JSON")
    changed = {change["name"] for change in cli_json("diff", a, b)["setup"]}
    assert changed == {"b.yaml: lr", "b.yaml: image", "b.yaml: support"}
    assert "Not compared: ds.json: it is not valid JSON." in cli("diff", a, b)


@pytest.mark.slow
def test_two_jobs_differ_in_the_setting_that_was_edited_and_in_nothing_else():
    job = script("import os, distlog; os.chdir('/'); distlog.event('ready')")
    for name, lr, port in (("a", 0.1, 1234), ("b", 0.2, 1235)):
        Path("job.yaml").write_text(f"lr: {lr}\nsteps: 5\npassword: {SECRET}")
        torchrun(job, "--config=job.yaml", "--port", port, DISTLOG_NAME=name).wait()
    change = {"name": "job.yaml: lr", "before": 0.1, "after": 0.2}
    assert cli_json("diff", "a", "b")["setup"] == [change]
    run = distlog.load("a")
    assert [event.ranks for event in run.events("job.configuration")] == [[0]]
    assert not any(SECRET.encode() in path.read_bytes() for path in run.path.rglob("*.jsonl"))
