import re
from dataclasses import replace
from typing import Any

import keysweep
from keysweep.cli import pasting
from keysweep.cli.commands import command
from keysweep.cli.options import Option
from keysweep.cli.options.change import BACKUP, change_options, read_mode
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.selection import PATTERNS, SELECTION, read_selection
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.runs import run_change
from keysweep.cli.views.wording import Wording


@command(
    examples={
        "Show a preview, ask, then delete the keys that match": (
            "keysweep delete 'session:*' -u redis://localhost"
        ),
        "Save the keys in a file first, so that the delete can be undone": (
            "keysweep delete 'cart:*' --backup carts.backup -u redis://localhost"
        ),
        "Count the keys that have not been used for 30 days, and delete nothing": (
            "keysweep delete 'cache:*' --idle-over 30d --dry-run -u redis://localhost"
        ),
    },
    arguments=[PATTERNS],
    options=[
        BACKUP,
        Option(
            "--until-clean", help="Scan again and again, until a whole pass finds no key to delete."
        ),
        *change_options("keys would be deleted"),
    ],
    groups=[SELECTION, TARGET, PACE],
    common="--url --db --dry-run --backup --exclude --yes",
)
def delete(**given: Any) -> int:
    selection, target, pace = read_selection(given), read_target(given), read_pace(given)
    flush = pasting.join(["keysweep", "flush", *pasting.target_words(given, target)])

    def with_server(texts: tuple[str, ...]) -> tuple[str, ...]:
        """The library's hint names no server, so pasted as it is it would flush KEYSWEEP_URL's."""
        return tuple(re.sub(r"keysweep flush -n \d+", lambda _: flush, text) for text in texts)

    def change(hooks: keysweep.Hooks) -> keysweep.Result:
        def show(preview: keysweep.Preview) -> None:
            if hooks.on_preview:
                hooks.on_preview(replace(preview, hints=with_server(preview.hints)))

        result = keysweep.delete(
            target,
            selection,
            backup=given["backup"],
            pace=pace,
            until_clean=given["until_clean"],
            **read_mode(given),
            hooks=replace(hooks, on_preview=show),
        )
        return replace(result, notes=with_server(result.notes))

    undo = pasting.undo_command(given, target, "deleted keys cannot be brought back")
    wording = Wording(label="Delete", action="delete", done="deleted", undo=undo)
    return run_change(change, given, wording, selection)
