"""The options that make a command cover more than one database or server."""

from keysweep import RefusedError, Target
from keysweep.cli.options import FILE_PATH, Given, Option, OptionGroup
from keysweep.cli.options.target import SERVER_OPTIONS, read_login, read_target
from keysweep.storage.targets_file import read_targets_file

TARGETS = Option(
    "--targets",
    "FILE",
    type=FILE_PATH,
    help="Cover each server in this file, which has one URL on each line. The other target "
    "options apply to all of them.",
)
SEVERAL = OptionGroup(
    "Options for several databases",
    [Option("--all-dbs", help="Cover every database that has keys."), TARGETS],
)


def read_targets(given: Given) -> Target | list[Target]:
    if given.get("all_dbs") and given["db"] is not None:
        raise RefusedError("-n names one database and --all-dbs every one; keep one of the two")
    if given["targets"] is None:
        return read_target(given)
    if any(given[name] for name in SERVER_OPTIONS):
        raise RefusedError("--targets names the servers, so leave out -u, -h, -p and -s")
    login = read_login(given)

    def read_url(url: str) -> Target:
        urls.append((read_target({**given, "url": url}, login), url))
        return urls[-1][0]

    return read_targets_file(given["targets"], read_url)


urls: list[tuple[Target, str]] = []  # for the commands that are printed for one of the servers
