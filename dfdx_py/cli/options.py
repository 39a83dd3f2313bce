"""Option values that several commands take."""

from pathlib import Path

import typer

from dfdx_py.atomic import expanded


def path_option(option: str, given: str | None) -> Path | None:
    # Path("") is the working folder, and usually comes from a variable that was not set.
    if given == "":
        raise typer.BadParameter("the path is empty.", param_hint=repr(option))
    return None if given is None else expanded(given)
