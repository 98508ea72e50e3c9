"""Reasoning effort: the levels that callers name, and their mapping to those of a chat template."""

import re

from ropewalk.errors import InputError

EFFORT_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_DEFAULT_LEVELS = ("low", "medium", "high")  # of a template that inserts the word without checking it


def validate_effort(effort: object) -> str:
    """Return `effort` as one of EFFORT_LEVELS. Raises InputError if it is not a level."""
    effort = "none" if effort == "off" else effort
    if not isinstance(effort, str) or effort not in EFFORT_LEVELS:
        raise InputError(f"reasoning_effort must be one of {', '.join(EFFORT_LEVELS)}, not {effort!r}.")
    return effort


def rank_template_levels(source: str, effort: str) -> list[str]:
    """Return the levels that the template `source` may accept, nearest to `effort` first. Ties go to the higher one."""
    if "reasoning_effort" not in source:
        return []
    levels = [level for level in EFFORT_LEVELS if re.search(f"['\"]{level}['\"]", source)]
    if len(set(levels) - {"none"}) < 2 and levels[:1] != ["none"]:
        levels = list(_DEFAULT_LEVELS)
    target = EFFORT_LEVELS.index(effort)
    candidates = [level for level in reversed(levels) if level != "none" or effort == "none"]
    return sorted(candidates, key=lambda level: abs(EFFORT_LEVELS.index(level) - target))
