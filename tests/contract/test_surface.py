"""What was released keeps working: names, arguments, flags and keys are added, and never taken back."""

import importlib
import inspect
import re

import surface

import saltus


def test_nothing_public_is_gone():
    present = surface.present()
    present |= {(owner, f"{item}!") for owner, item in present}  # An argument may gain a default.
    assert sorted(surface.pinned() - present) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(surface.present() - surface.pinned()) == [], (
        "if this is meant, run tests/contract/surface.py"
    )


def test_the_page_lists_the_public_names():
    assert surface.rows("Names") == surface.exported()
    assert all(hasattr(saltus, package.partition(".")[2] or "Task") for package in surface.exported())


def test_the_page_says_what_is_public_of_each_class():
    classes = {
        name: thing
        for package, names in surface.exported().items()
        for name in names
        if inspect.isclass(thing := getattr(importlib.import_module(package), name))
    }
    listed = surface.YOURS | surface.OURS
    assert listed.keys() == classes.keys() - {"Environment", "SaltusError"}
    for name, members in listed.items():
        source = "".join(
            inspect.getsource(own) for own in classes[name].__mro__ if "saltus" in own.__module__
        )
        for member in members:
            assert hasattr(classes[name], member) or re.search(
                rf"self\.{member}\b|\n    {member}:", source
            ), member
