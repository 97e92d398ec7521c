"""The revisions of the toolbox's arithmetic, by registered name."""

#: Those above 1. Raise a name's revision when any number of a run that uses it can differ. The
#: names are "core", those of learners, rules, data sets and backbones, "timm", and `SWITCHES`.
REVISIONS: dict[str, int] = {}
#: Keys that bring in arithmetic of their own.
SWITCHES = ("average_decay", "continues", "step_eval", "track_flatness")


def revision(name: str) -> int:
    return REVISIONS.get(name, 1)
