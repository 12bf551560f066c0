"""The preview, as a person reads it before saying yes."""

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from keysweep import Preview
from keysweep.cli import units
from keysweep.cli.terminal import err, note
from keysweep.keys.quoting import show

_MAX_SERVERS = 6
_MAX_SHAPES = 10
_MAX_BIG_KEYS = 5
_MAX_NAME = 100


def show_preview(preview: Preview, *, verb: str, undo: str | None, show_keys: bool) -> None:
    _row("Server", _servers(preview))
    _row(
        "Database",
        f"db {preview.db}" + ("" if preview.keys is None else f", {units.keys(preview.keys)}"),
    )
    _row(verb, Text(preview.selection, "bold"))
    _row("Matches", _matches(preview))
    if preview.shapes:
        err.print(_shapes(preview, show_keys), soft_wrap=False)
    if preview.measured:
        _row("Big keys", _big_keys(preview, show_keys))
    if preview.expected_seconds is not None and (preview.matches or not preview.exact):
        seconds = preview.expected_seconds
        _row("Time", "under a second" if seconds < 1 else f"about {units.duration(round(seconds))}")
    if undo and (preview.matches or not preview.exact):
        _row("Undo", undo)
    for hint in preview.hints:
        err.print(Text.assemble(("hint: ", "bold yellow"), (hint, "yellow")))
    for text in preview.notes:
        note(text)


def _row(label: str, value: str | Text) -> None:
    lines = (Text(value) if isinstance(value, str) else value).split("\n")
    for at, line in enumerate(lines):
        err.print(Text.assemble((f"{'' if at else label:<10}", "dim"), line))


def _servers(preview: Preview) -> str:
    lines = [f"{server.address}  {server.product}, {server.role}" for server in preview.servers]
    if len(lines) > _MAX_SERVERS:
        lines[_MAX_SERVERS - 1 :] = [f"and {len(lines) - _MAX_SERVERS + 1} more"]
    if preview.is_cluster:
        count = len(preview.servers)
        lines.insert(0, f"a cluster, {count} shard{'s' * (count != 1)} to sweep")
    return "\n".join(lines)


def _matches(preview: Preview) -> Text:
    if not preview.matches:
        if preview.exact:
            return Text("none: the whole database was walked")
        return Text(
            f"none among the {units.keys(preview.examined)} looked at; the rest may hold some"
        )
    count = (
        units.keys(preview.matches) if preview.exact else f"~{units.rounded(preview.matches)} keys"
    )
    text = Text(count, "bold")
    if preview.keys:
        share = min(1.0, preview.matches / preview.keys)
        percent = "under 1%" if share < 0.01 else f"{'' if preview.exact else '~'}{share:.0%}"
        text.append(f", {percent} of the database", "bold red" if share > 0.9 else "")
    basis = "counted" if preview.exact else f"estimated from {units.keys(preview.examined)}"
    return text.append(f" ({basis})", "dim")


def _shapes(preview: Preview, show_keys: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", min_width=19, no_wrap=True)
    table.add_column(style="cyan", overflow="fold")
    table.add_column(style="dim", overflow="fold")
    for shape in preview.shapes[:_MAX_SHAPES]:
        examples = map(show, shape.examples) if show_keys else shape.masked_examples
        others = [_cut(example) for example in dict.fromkeys(examples) if example != shape.shape]
        count = f"{shape.keys:,}" if preview.exact else f"~{units.rounded(shape.keys)}"
        table.add_row(count, Text(_cut(shape.shape)), Text("\n".join(others)))
    if rest := preview.shapes[_MAX_SHAPES:]:
        count = f"{'' if preview.exact else '~'}{sum(shape.keys for shape in rest):,}"
        table.add_row(count, f"in {len(rest)} more shapes", "")
    return table


def _big_keys(preview: Preview, show_keys: bool) -> Text:
    is_all = preview.exact and preview.measured >= preview.matches
    among = "" if is_all else f" among the {preview.measured:,} measured"
    if not preview.big_keys:
        return Text(f"none{among}")
    lines = [f"{len(preview.big_keys):,} of 1 MB or more{among}"]
    for key in preview.big_keys[:_MAX_BIG_KEYS]:
        name = show(key.name) if show_keys else key.masked_name
        lines.append(f"{decimal(key.bytes_used):>9}  {key.type}  {_cut(name)}")
    return Text("\n".join(lines), "yellow")


def _cut(name: str) -> str:
    return name if len(name) <= _MAX_NAME else name[:_MAX_NAME] + "..."
