"""Secrets are taken out of every event, and what only looks like one stays as it is."""

import argparse
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlog.events.job import Log, Waits
from distlog.events.secrets import Secrets
from distlog.store import secret_hashes
from distlog.store.layout import Writer
from distlog.store.spool import Spool

# The secret stands in place of the $.
WITH_A_SECRET = [
    "503 for https://bucket.invalid/x?X-Amz-Date=1&X-Amz-Signature=$",
    "Max retries exceeded with url: /x?X-Goog-Signature=$ (Caused by Timeout)",
    "https://a.invalid/c/b?sv=2024&sig=$&se=1",
    "https://a.invalid/v1?key=$",
    "https://a.invalid/v1?a=1&token=$&b=2",
    "https://a.invalid/x?X-Amz-Credential=$&X-Amz-Expires=60",
    "postgres://me:$@db/clicks",
    "redis://:$@cache:6379",
    "{'lr': 0.1, 'password': '$'}",
    '{"apiKey": "$", "n": 1}',
    r'{"config": "{\"client_secret\": \"$\"}"}',
    "Namespace(lr=0.1, hf_token='$', tokenizer='gpt2')",
    "Config(token=b'$')",
    "OrderedDict([('lr', 0.1), ('db_password', '$')])",
    "['train.py', '--hub-token', '$', '--lr', '1']",
    "train.py --api-key $ --lr 1",
    "db:\n  user: me\n\tpassword:\t$\n  port: 5432",
    "first\nauth=$",
    "  wandb_api_key ............ $",
    "os.environ['HF_TOKEN'] = '$'",
    "AWS_SECRET_ACCESS_KEY=$",
    "Invalid API key: $",
    "Authorization: Basic $",
    "sent Bearer $ twice",
    "\x1b[36mpassword\x1b[0m=\x1b[35m$\x1b[0m",
    "İİ größe token=$ ✓",
    "{'password': '$",
]
WELL_KNOWN = [
    "hf_" + "aB3" * 11,
    "ghp_" + "aB3" * 12,
    "AKIA" + "AB23" * 4,
    "sk-proj-" + "aB3" * 12,
    "eyJ" + "aB3" * 6 + ".eyJ" + "aB3" * 6 + "." + "aB3" * 9,
]
LOOK_ALIKES = [
    "tokens: 4096",
    "eos_token=</s> pad_token='[PAD]' bos_token: <|begin_of_text|> image_token='<image_1>'",
    "token_loss=0.3 loss_per_token=0.31 ms/token: 12.5ms max_new_token=100000",
    "next token: hello, token=50256, token='▁the1234'",
    "Unexpected token: identifier",
    "pass 3, pass: 10/100, pass=forward, backward pass: layer12",
    "Eval pass: 100%|██████| 5/5",
    "compiler pass: fuse_conv2d_bn",
    "key=user_id sort_key=feature_12 KeyError: 'user_id' keys=['f1', 'f2']",
    "Missing key(s) in state_dict: 'embed_token.weight'",
    "tokenizer=meta-llama/Llama-3.1-8B tokenizer_name='bert-base-uncased'",
    "hf_model_name_or_path_of_the_teacher=gpt2 sk-learn-baseline-with-more-trees",
    "use_auth_token=True, hub_token=None, password='', api_key: null",
    "credentials=/etc/keys/gcs1.json token_file=/run/token1",
    "columns ['user', 'password', 'email']",
    "the password is wrong, and the bearer of it unknown",
    "tcp://node1:29500 s3://bucket/a@2 docker://image:v1@sha256:0a1b http://host:80/me@x",
    "signature=(x, y) sig=0.5 author: someone12",
    'login(token=os.getenv("HF_TOKEN"), password=args.password, api_key=keys["a"])',
    'raise ValueError(f"bad password: {password}")',
    'get(f"{host}/x?X-Amz-Signature={signature}")',
]


@pytest.fixture
def stored(tmp_path):
    """Returns the data of an event as a spool has stored it."""
    spool = Spool(tmp_path, Writer.new(0, 0), 1 << 30, Secrets())

    def store(data):
        spool.write("any", data, None, plain=True)
        [segment] = tmp_path.glob("*.jsonl")
        return json.loads(segment.read_bytes().splitlines()[-1])["data"]

    yield store
    spool.close()


def as_line(text):
    return Log(level="INFO", message=text, source="stdout")


@pytest.mark.parametrize("text", WITH_A_SECRET)
def test_only_the_secret_is_taken_out(text, stored):
    assert stored(as_line(text.replace("$", "private1")))["message"] == text.replace(
        "$", "<redacted>"
    )


@pytest.mark.parametrize("token", WELL_KNOWN)
def test_a_well_known_token_needs_no_name(token, stored):
    assert stored({"note": f"got\n{token} back"}) == {"note": "got\n<redacted> back"}


def test_a_private_key_and_a_password_of_several_words_go_whole(stored):
    frame = "-----BEGIN PRIVATE KEY-----\n{}-----END PRIVATE KEY-----"
    assert stored({"a": frame.format("aB3+" * 16 + "\naB==\n")}) == {
        "a": frame.format("<redacted>")
    }
    assert stored({"a": r"password='it\'s a, b' next"}) == {"a": "password='<redacted>' next"}


@pytest.mark.parametrize("text", LOOK_ALIKES)
def test_an_ordinary_line_stays_whole(text, stored):
    assert stored(as_line(text))["message"] == text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"password": "words only"}, {"password": "<redacted>"}),
        ({"password": 123456}, {"password": "<redacted>"}),
        ({"a": [{"X-Api-Key": "k"}]}, {"a": [{"X-Api-Key": "<redacted>"}]}),
        ({"secrets": {"db": "x", "n": 2}}, {"secrets": {"db": "<redacted>", "n": 2}}),
        ({"auth": ["me", "private1"]}, {"auth": ["me", "<redacted>"]}),
        ({"a": argparse.Namespace(token="private1")}, {"a": {"token": "<redacted>"}}),
    ],
)
def test_a_field_that_is_named_like_a_secret_is_taken_out(fields, expected, stored):
    assert stored(fields) == expected


def test_ordinary_fields_stay_whole(stored):
    fields = {"token": "the", "next_token": 50256, "pass": 3, "key": "user_id", "hf_token": None}
    fields |= {"eos_token": "</s>", "tokens": ["abc123def"], "secret": 0.5}
    assert stored(dict(fields)) == fields


def test_a_key_of_a_built_in_event_is_no_name_of_a_secret(stored):
    waits = Waits(steps=1, samples=1, waiting=0, busy_at={"a.py:1 in read_password": 5000})
    assert stored(waits)["busy_at"] == {"a.py:1 in read_password": 5000}


PIECES = ["token", "password", "api key", "--auth", "=", ": ", " ", "'", '"', "\\", "\n", "\t", ","]
PIECES += ["(", "private1", "://", "me:", "@", "?sig=", "Bearer ", WELL_KNOWN[0], "é", "n"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), min_size=50))
def test_the_quick_look_misses_nothing_that_the_close_one_finds(texts):
    secrets = Secrets()
    for text in texts:
        if secrets.redact(text) != text:
            assert secrets.may_be_in(json.dumps({"a": text}, ensure_ascii=False).encode()), text


def test_a_fingerprint_finds_its_secret_and_does_not_hold_it(tmp_path):
    secret_hashes.add(str(tmp_path), ["private1"])
    assert list(secret_hashes.find(str(tmp_path), "private2 private1")) == [(9, 17)]
    assert b"private" not in (tmp_path / "secret_hashes").read_bytes()
