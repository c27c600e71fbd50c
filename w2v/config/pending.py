"""To be deleted."""

from w2v.recipes.set_up import Job  # noqa: F401
from w2v.tasks.downstream import is_downstream  # noqa: F401


def command(name):
    return None
