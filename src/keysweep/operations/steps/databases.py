"""The databases of one change, taken through each step together. Mostly there is just one."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from keysweep.client.link import UnavailableError
from keysweep.engine.control import StoppedError
from keysweep.engine.events import OnProgress, Result
from keysweep.errors import FailedError, RefusedError
from keysweep.operations.steps.checkpoints import Checkpoints
from keysweep.operations.steps.combining import combined_preview, combined_result, located, run_each
from keysweep.operations.steps.database_change import DatabaseChange
from keysweep.operations.steps.invocation import Invocation
from keysweep.operations.steps.opening import lost_before_the_run, stopped_early
from keysweep.operations.steps.places import (
    CHANGED_SINCE,
    Place,
    side_by_side,
    why_fell_short,
)
from keysweep.preview.report import Preview
from keysweep.sources.backup import Backup
from keysweep.storage.checkpoint import Checkpoint, id_of, remove_superseded

Step = Callable[[DatabaseChange, OnProgress], Result]


class Databases:
    """With `is_several`, one that cannot be used is left out and reported, and the rest go on."""

    def __init__(
        self,
        places: list[Place],
        parts: list[DatabaseChange],
        invocation: Invocation,
        *,
        is_several: bool,
        all_dbs: bool,
    ) -> None:
        self.parts = parts  # those that can be used
        self._places = places
        self._problems = {id(place): place.problem for place in places if place.problem}
        self._invocation, self._control = invocation, invocation.control
        self._is_several, self._all_dbs = is_several, all_dbs

    @property
    def missing(self) -> list[str]:
        return [located(str(p), why) for p in self._places if (why := self._problems.get(id(p)))]

    @property
    def _work(self) -> set[str]:
        """With `all_dbs`, that includes the databases that happen to be empty."""
        return {part.job_id if self._all_dbs else part.work_id for part in self.parts}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Several share one lock, and each has its own only during its turn: a lock is a file."""
        with closing(Checkpoints(Checkpoint(id_of("several", *sorted(self._work))))) as whole:
            if self._is_several and self._invocation.keeps_files:
                whole.lock(resume=False)
            for part in self.parts:
                part.lock()
                if self._is_several:
                    part.checkpoints.close()
            yield

    def open(self, *, previews: bool) -> list[Preview]:
        """A refusal by any of them refuses the whole."""

        def open_one(part: DatabaseChange) -> Preview | None:
            try:
                part.open()
                return part.preview() if previews else None
            except UnavailableError as error:  # before the run, which knows how to wait
                self._control.raise_if_stopped()
                raise lost_before_the_run(error) from None

        def open_one_of_several(part: DatabaseChange) -> Preview | None:
            try:
                return open_one(part)
            except RefusedError as error:
                raise RefusedError(f"{part.place}: {error.args[0]}") from None
            except FailedError as error:
                self._problems[id(part.place)] = error.args[0]
                return None
            finally:
                part.set_aside()

        work = open_one_of_several if self._is_several else open_one
        found = side_by_side(self.parts, lambda part: part.place.server, work, self._control)
        self.parts = [part for part in self.parts if id(part.place) not in self._problems]
        if not self.parts:
            raise FailedError("; ".join(self.missing))
        return [each for each in found if each]

    def whole_preview(self, previews: list[Preview]) -> Preview:
        found = combined_preview(previews, self.missing) if self._is_several else previews[0]
        for hint in found.hints:
            self.parts[0].job.target.note(hint)
        return found

    def each(self, step: Step) -> list[Result]:
        def one_of_several(part: DatabaseChange, on_progress: OnProgress) -> Result:
            if reason := self._control.stop_reason():
                return stopped_early(StoppedError(reason))
            try:
                part.take_up()
                return step(part, on_progress)
            except StoppedError as error:
                return stopped_early(error)
            except (FailedError, RefusedError) as error:
                if not self._invocation.is_changing:
                    raise
                return Result(status="failed", reason=error.args[0])  # others may be done by now
            finally:
                part.set_aside()

        work = one_of_several if self._is_several else step
        on_progress = self._invocation.on_progress
        return run_each(self.parts, lambda part: part.place, work, self._control, on_progress)

    def run(self) -> Result:
        def one_of_several(part: DatabaseChange, on_progress: OnProgress) -> Result:
            result = part.run(on_progress)
            part.save_checkpoint()  # also if it is done: --resume must not extend its TTLs again
            return result

        if self._invocation.mode.resume:  # so that runs with a limit reach them all in turn
            self.parts.sort(key=lambda part: part.checkpoints.saved_at)
        return self.ended(self.each(one_of_several if self._is_several else DatabaseChange.run))

    def ended(self, results: list[Result]) -> Result:
        """With the checkpoints saved or removed."""
        if len(self.parts) > 1 and not self._invocation.mode.dry_run:
            results = self._tested_again(results)
        is_covered = not self._problems and all(part.is_covered for part in self.parts)
        ended = []
        for part, result in zip(self.parts, results, strict=True):
            checkpoints = part.checkpoints
            if part.is_covered:
                result = part.operation.conclude(part.job, result)
            if is_covered:
                checkpoints.remove()
                checkpoints.close()
            elif self._invocation.is_changing and not self._is_several:
                part.save_checkpoint()
            notes = dict.fromkeys([*result.notes, *filter(None, [checkpoints.trouble])])
            ended.append(replace(result, resumable=checkpoints.is_kept, notes=tuple(notes)))
        whole, is_real = self.whole_result(ended), not self._invocation.mode.dry_run
        if is_covered and is_real:
            remove_superseded({part.work_id for part in self.parts} | self._work)
        if whole.status == "complete" and not isinstance(self.parts[0].chosen.source, Backup):
            why = why_fell_short(
                self._places, self._control, all_dbs=self._all_dbs, has_tested_each=is_real
            )
            return replace(whole, status="incomplete", reason=why) if why else whole
        return whole

    def _tested_again(self, results: list[Result]) -> list[Result]:
        """A database's own test of completeness was not last of all, if others went on."""
        if self._control.stop_reason() and any(each.status != "complete" for each in results):
            return results  # it must end now, and will not exit 0 anyway

        def test(each: tuple[DatabaseChange, Result]) -> Result:
            part, result = each
            if not part.is_covered or part.is_still_covered():
                return result
            part.is_covered = False
            return replace(result, status="incomplete", reason=CHANGED_SINCE)

        pairs = list(zip(self.parts, results, strict=True))
        return side_by_side(pairs, lambda each: each[0].place.server, test, self._control)

    def whole_result(self, results: list[Result]) -> Result:
        if not self._is_several:
            return results[0]
        by_place = {id(part.place): each for part, each in zip(self.parts, results, strict=True)}
        by_place |= {at: Result(status="failed", reason=why) for at, why in self._problems.items()}
        return combined_result(Result, self._places, [by_place[id(p)] for p in self._places])
