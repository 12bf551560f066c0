"""A change of prefix, as --from and --to give it."""

from dataclasses import dataclass

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.text import show


@dataclass(frozen=True)
class Renaming:
    old: bytes
    new: bytes

    @classmethod
    def of(cls, old: bytes | None, new: bytes | None) -> "Renaming | None":
        """None if neither option was given."""
        if old is None and new is None:
            return None
        if old is None or new is None:
            raise RefusedError(
                f"give both {opt.FROM_PREFIX} and {opt.TO_PREFIX}; either may be empty ('')"
            )
        if old == new:
            raise RefusedError(
                f"{opt.FROM_PREFIX} and {opt.TO_PREFIX} are both {show(old)}, so no name would "
                "change; correct one of them"
            )
        return cls(old, new)

    def __str__(self) -> str:
        old, new = show(self.old), show(self.new)
        if not self.old:
            return f"with the prefix {new} added"
        return "with the prefix " + (f"{new} in place of {old}" if self.new else f"{old} stripped")

    @property
    def notes(self) -> list[str]:
        return [
            f"The * in {show(prefix)} is no wildcard: {option} takes exact text."
            for option, prefix in ((opt.FROM_PREFIX, self.old), (opt.TO_PREFIX, self.new))
            if b"*" in prefix
        ]

    def __call__(self, key: bytes) -> bytes:
        """The new name of a key that starts with the old prefix."""
        return self.new + key[len(self.old) :]
