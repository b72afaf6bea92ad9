"""Takes the ranks of a process group through the steps of one call, so that they all succeed or all raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from tensorferry._errors import ArgumentError, Error
from tensorferry._torch.dtensors import own_rank

Report = TypeVar("Report")
Decision = TypeVar("Decision")


@dataclass
class _Failure:
    error: Exception


class Ranks:
    """Without a process group, this process is the only rank."""

    def __init__(self, group: "dist.ProcessGroup | None", doing: str, after_loss: str) -> None:
        """`doing` is a phrase such as "saving a.pt". `after_loss` says what a lost rank leaves behind."""
        self._group, self._doing, self._after_loss = group, doing, after_loss
        rank = own_rank()
        if rank is not None and dist.get_rank(group) < 0:
            raise ArgumentError(
                f"Rank {rank} is not in the group that is {doing}.", remedy="Call this only on its members."
            )
        self.own = rank or 0
        self.members = [0] if rank is None else dist.get_process_group_ranks(group or dist.group.WORLD)
        self.first = self.members[0]

    def step(self, work: Callable[[], Report], decide: Callable[[list[Report]], Decision]) -> Decision:
        """Every rank works, the first one decides from all their reports, and every rank gets the decision.

        If either function raises anywhere, that rank raises its own exception and the others one that names
        it. A step is one `gather_object` and one `broadcast_object_list`.
        """
        if len(self.members) == 1:
            return decide([work()])
        report, error = self._attempt(work)
        reports: Any = [None] * len(self.members) if self.own == self.first else None
        self._talk(lambda: dist.gather_object(report, reports, self.first, self._group), error)
        reply: list[Any] = [None]
        if reports is not None:
            reply[0] = next((one for one in reports if isinstance(one, _Failure)), None)
            if reply[0] is None:
                reply[0], error = self._attempt(lambda: decide(reports))
        self._talk(lambda: dist.broadcast_object_list(reply, self.first, self._group), error)
        if isinstance(reply[0], _Failure):
            raise error or reply[0].error
        decision: Decision = reply[0]
        return decision

    def together(self, work: Callable[[], object]) -> None:
        """Takes a step in which there is nothing to decide."""
        self.step(lambda: work() and None, lambda reports: None)

    def _attempt(self, work: Callable[[], object]) -> tuple[object, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            return _Failure(self._for_other_ranks(error)), error

    def _for_other_ranks(self, error: Exception) -> Exception:
        """Returns an exception that can be pickled, and that the same handlers catch if it is one of ours."""
        where = f"On rank {self.own}"
        if isinstance(error, OSError) and error.errno is not None:
            return OSError(error.errno, f"{where}: {error.strerror}")
        if isinstance(error, Error):
            return type(error)(f"{where}: {error.cause}", remedy=error.remedy)
        return Error(
            f"{where}, {self._doing} failed with {type(error).__name__}: {error}",
            remedy="That rank's traceback says more.",
        )

    def _talk(self, collective: Callable[[], object], own_error: Exception | None) -> None:
        try:
            collective()
        except RuntimeError as error:
            if own_error is not None:
                raise own_error from error
            raise Error(
                f"Rank {self.own} lost contact with the others while {self._doing}. {self._after_loss}",
                remedy="A rank has died, or did not make this call within the group's timeout. Every rank of "
                "the group has to make it.",
            ) from error
