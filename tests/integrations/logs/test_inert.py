"""Describing values without running the job's code."""

from collections.abc import Mapping

from distlog.integrations.logs import inert


def test_a_container_that_holds_itself_is_not_followed():
    loop = {"n": 1}
    loop |= dict.fromkeys("ab", loop)
    assert str(inert.stand_in(loop)) == "{'n': 1, 'a': <dict>, 'b': <dict>}"


def test_extra_fields_call_no_method_of_the_scripts():
    calls = []

    def noted(self, *arguments):
        calls.append(type(self))

    class Lazy(Mapping):
        __getitem__ = __iter__ = __len__ = noted

    class Window(list):
        __iter__ = __len__ = noted

    class Config(dict):
        items = __iter__ = noted

    fields = inert.extra_fields({"a": Lazy(), "b": Window([1]), "c": Config(lr=2)})
    assert (fields, calls) == ({"a": {"type": "Lazy"}, "b": [1], "c": {"lr": 2}}, [])
