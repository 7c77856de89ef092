"""Fail if the public API would break a program that was written against a release.

Public means `interp.__all__` and `training.__all__`, with their classes' members. Modules may move.
"""

import subprocess
import sys

import griffe

RELEASES = ["2fbaf3d"]
PACKAGES = ["interp", "training"]
# These passed *args and **kwargs on to TransformerLens, and now name its arguments.
SPELLED_OUT = {
    "add_caching_hooks",
    "add_hook",
    "apply_ln_to_stack",
    "hooks",
    "run_with_cache",
    "stack_activation",
}


def breakages(old: griffe.Module, new: griffe.Module) -> list[str]:
    """griffe compares whole modules, so each is first cut down to the names that it exports."""
    for module in (old, new):
        for member in module.members.values():
            member.public = member.name in module.exports
    return [
        breakage.explain()
        for breakage in griffe.find_breaking_changes(old, new)
        if not is_harmless(breakage)
    ]


def is_harmless(breakage: griffe.Breakage) -> bool:
    """Changes in how a name is built, which no caller can see."""
    kinds = griffe.BreakageKind
    if breakage.kind in (kinds.CLASS_REMOVED_BASE, kinds.ATTRIBUTE_CHANGED_VALUE):
        return True
    if breakage.kind is kinds.OBJECT_CHANGED_KIND:  # a function that was bound to its name
        return breakage.obj.is_function and breakage.old_value is not griffe.Kind.CLASS
    return breakage.obj.name in SPELLED_OUT


if __name__ == "__main__":
    if subprocess.run(["git", "cat-file", "-e", *RELEASES[:1]], check=False).returncode:
        print("The API was NOT checked: this clone lacks the released commits.", file=sys.stderr)
        sys.exit()
    problems = [
        problem
        for release in RELEASES
        for package in PACKAGES
        for problem in breakages(
            griffe.load_git(package, ref=release, resolve_aliases=True),
            griffe.load(package, search_paths=["."], resolve_aliases=True),
        )
    ]
    sys.exit("\n".join(problems) or None)
