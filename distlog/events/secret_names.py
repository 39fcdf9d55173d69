"""Tells from a value's name whether it is a secret.

In training, "token" and "pass" are everyday words. Under such a name only a value that looks
generated is a secret. Under "password" or "api_key", any value is.
"""

import enum
import functools
import os
import re


class Secrecy(enum.IntEnum):
    NONE = 0
    POSSIBLE = 1
    CERTAIN = 2


# Each of these is matched against the end of a name in snake case.
_CERTAIN = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|_pwd|authorization"
    r"|(api|access|secret|private|account|license|wandb|auth|signing|encryption)_?keys?(_id)?"
    r"|(hf|hub|api|access|auth|bearer|refresh|session|security|sas|github|slack)_?token"
    r"|(db|user|admin|root|smtp|mysql|redis)_pass)$"
)
_POSSIBLE = re.compile(r"(token|credentials?|cookie|(^|_)(pass|auth|pat|sas))$")
_OF_TRAINING = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|per|max|forward|backward)_(\w+_)?(token|pass)$"
)
_NO_VALUE = re.compile(r"|none|null|true|false|\?+|\*+|<redacted>|[-+]?\d*\.\d+(e[-+]?\d+)?", re.I)
_GENERATED = re.compile(r"[\w.~+/=@!#$%^*:;-]{6,}", re.ASCII)
_AMOUNT = re.compile(r"[-+\d.,:/%e]+[a-z/]{0,4}")  # as 12.5ms or 10/100
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z\d]{1,10})+")
_GENERATED_LENGTH = 16  # from here on, a value needs no digit to be more than a word
JUDGED_CHARACTERS = 128  # of a name's end and a value's start, so that a long one costs no more


@functools.lru_cache(4096)
def _secrecy(name: str) -> Secrecy:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    if _CERTAIN.search(words):
        return Secrecy.CERTAIN
    if _POSSIBLE.search(words) and not _OF_TRAINING.search(words):
        return Secrecy.POSSIBLE
    return Secrecy.NONE


def secrecy_of(name: str) -> Secrecy:
    return _secrecy(name[-JUDGED_CHARACTERS:])


def is_secret(value: str, secrecy: Secrecy) -> bool:
    """Judges a value that stands under a name of this secrecy."""
    value = value[:JUDGED_CHARACTERS]
    if not secrecy or _NO_VALUE.fullmatch(value):
        return False
    if secrecy is Secrecy.CERTAIN:
        return True
    value = value.removeprefix("Basic ").removeprefix("Token ").partition("; ")[0]
    if not _GENERATED.fullmatch(value) or _AMOUNT.fullmatch(value) or _SNAKE_CASE.fullmatch(value):
        return False
    return (len(value) >= _GENERATED_LENGTH or any(map(str.isdigit, value))) and not is_path(value)


def is_path(value: str) -> bool:
    """A leading slash is not enough: one base64 key in 64 has one."""
    # By name alone, since a look at a network disk can take for ever.
    return value.startswith("/") and value.split("/")[1] in _top_folders()


@functools.cache
def _top_folders() -> list[str]:
    return os.listdir("/")
