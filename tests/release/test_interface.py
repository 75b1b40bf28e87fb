"""Every name, argument and flag of a release still means what it did. Additions are welcome."""

import functools

import pytest

import overbrim
from tests.release import RELEASES, command, interface, read
from tests.release.signatures import arguments_of, broken_arguments, broken_names

DESCRIBE = {
    "names": functools.cache(interface.describe),
    "colossalai": functools.cache(interface.describe_colossalai),
}


def test_releases_are_found():
    assert {"v0_1", "v0_2"} <= {*RELEASES}


@pytest.mark.parametrize("kind", DESCRIBE)
@pytest.mark.parametrize("release", RELEASES)
def test_names(release, kind):
    broken = list(broken_names(read(release, kind), DESCRIBE[kind]()))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("release", RELEASES)
def test_config_choices(release):
    for field, choices in read(release, "config_choices").items():
        for choice in choices:
            assert getattr(overbrim.Config(**{field: choice}), field) == choice


@pytest.mark.parametrize("release", RELEASES)
def test_command(release):
    broken = list(command.broken_flags(read(release, "command"), command.describe()))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a: 0, lambda a=1, *args, **kwargs: 0, True),
        (lambda *, a=1, b=2: 0, lambda *, c=3, b=2, a=1: 0, True),
        (lambda *, a=1: 0, lambda a=1: 0, True),
        (lambda a, /, *args, **kwargs: 0, lambda b, /, *rest, **options: 0, True),
        (lambda a, b=1: 0, lambda a: 0, False),
        (lambda a, b=1: 0, lambda a, c=1: 0, False),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, False),
        (lambda a=1: 0, lambda a=2: 0, False),
        (lambda a=None: 0, lambda a: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda a: 0, lambda *, a: 0, False),
        (lambda a: 0, lambda a, /: 0, False),
        (lambda a, *args: 0, lambda a, b=1, *args: 0, False),
        (lambda **kwargs: 0, lambda: 0, False),
    ],
)
def test_the_rule_for_arguments(old, new, compatible):
    assert any(broken_arguments(arguments_of(old), arguments_of(new))) != compatible


def test_the_rule_for_names():
    old = {"f": {"arguments": []}, "Error": {"bases": ["ValueError"]}}
    assert not any(broken_names(old, old | {"g": {}, "Error": {"bases": ["New", "ValueError"]}}))
    assert list(broken_names(old, {"Error": {}})) == [
        "f is gone",
        "Error is no longer a ValueError",
    ]
    assert any(broken_names(old, old | {"f": {}}))


def test_the_rule_for_flags():
    optional, required = {"default": "1", "values": 1}, {"required": True, "values": 1}
    old = {"run": {}, "run --a": optional, "run --b": required}
    for change in ({"run --c": optional}, {"run --b": optional}, {"new": {}, "new --c": required}):
        assert not any(command.broken_flags(old, old | change))
    for change in ({"default": "2"}, {"values": 0}):
        assert any(command.broken_flags(old, old | {"run --a": optional | change}))
    for new in ({"run": {}}, old | {"run --a": required}, old | {"run --c": required}):
        assert any(command.broken_flags(old, new))
