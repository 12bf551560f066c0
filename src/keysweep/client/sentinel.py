"""Asking the sentinels who the primary is."""

import math
import time

from keysweep.client.address import Address
from keysweep.client.dial import Dialer
from keysweep.client.link import ErrorReply, Link, NeedsPasswordError, UnavailableError
from keysweep.client.parallel import ParallelQuery
from keysweep.client.turns import Call
from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.spelling import spelt
from keysweep.text import show, to_bytes

FAILOVER_POLL_S = 0.1


class Sentinels:
    def __init__(
        self, name: str, sentinels: tuple[tuple[Dialer, Address], ...], call: Call
    ) -> None:
        self._call = call
        self._name = to_bytes(name)
        self._dialers = {address: dialer for dialer, address in sentinels}
        self._query = ParallelQuery(self._ask)
        self._links: dict[Address, Link] = {}
        self.primary_seen_at = math.inf  # by any of them; infinite until one has answered

    def primary(self) -> Address:
        """The primary of the newest configuration that any sentinel knows."""
        asked_at = time.monotonic()
        answers = self._query.answers(list(self._dialers))
        views = [answer for answer in answers if isinstance(answer, dict)]
        if not views:
            refusals = [answer for answer in answers if isinstance(answer, RefusedError)]
            if refusals:
                raise refusals[0]
            if isinstance(answers[0], NeedsPasswordError):
                answers[0] = NeedsPasswordError(
                    spelt(
                        "--sentinel-password-file or KEYSWEEP_SENTINEL_AUTH",
                        "`Sentinel(name, Login(password=...))`",
                    )
                )
            raise UnavailableError(
                f"no sentinel answers; {next(iter(self._dialers))}: {answers[0]}"
            )
        if any(b"failover_in_progress" in view[b"flags"] for view in views):
            self.primary_seen_at = -math.inf
            raise UnavailableError("the sentinels are in the middle of a failover")
        silent_ms = min(int(view.get(b"last-ok-ping-reply", 0)) for view in views)
        self.primary_seen_at = asked_at - silent_ms / 1000
        newest = max(views, key=lambda view: int(view[b"config-epoch"]))
        return Address(newest[b"ip"].decode("ascii", "replace"), int(newest[b"port"]))

    def _ask(self, address: Address) -> dict[bytes, bytes]:
        link, dialer = self._links.get(address), self._dialers[address]
        command = (b"SENTINEL", b"MASTER", self._name)
        if not link and (reused := dialer.reuse(address, self._call, [command])):
            link, (reply,) = reused
            link.turns.leave()  # a sentinel has no clients to delay
            self._links[address] = link
        else:
            if link is None or not link.is_open:
                link = self._links[address] = dialer.dial(address)
            link.is_reusable = False
            (reply,) = link.ask(command)
        if not isinstance(reply, ErrorReply):
            link.is_reusable = True
            return dict(zip(reply[::2], reply[1::2], strict=True))
        if "No such master" in str(reply):
            (known,) = link.ask((b"SENTINEL", b"MASTERS"))
            names = [show(fields[1]) for fields in known] if isinstance(known, list) else []
            raise RefusedError(
                f"the sentinel {address} monitors no primary named {show(self._name)}; "
                f"it monitors: {', '.join(names) or 'none'}"
            )
        if "unknown command" in str(reply):
            raise RefusedError(
                f"{address} is not a sentinel; give a sentinel's address, or remove {opt.SENTINEL}"
            )
        if reply.code == "NOAUTH":
            raise NeedsPasswordError
        raise UnavailableError(f"it says {reply}")

    def release(self) -> None:
        for address, link in list(self._links.items()):
            self._dialers[address].release(link)

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()
