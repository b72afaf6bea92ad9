"""A Lightning callback that reports stray tensors and explains device mismatch errors."""

from typing import Any

from tensorferry._errors import warn
from tensorferry._explain.explain import add_explanation
from tensorferry._inventory import Inventory
from tensorferry._live.audit import audit
from tensorferry._saving.capture import capture
from tensorferry.lightning._packages import Callback

_MAX_STRAYS = 10


class ExplainDevices(Callback):  # type: ignore[misc]
    """This callback warns of stray tensors when fitting starts, and names the tensor in a device mismatch.

    Args:
        print_saved: If True, the device of every tensor is printed for each checkpoint that is saved.
    """

    def __init__(self, *, print_saved: bool = False) -> None:
        super().__init__()
        self._print_saved = print_saved

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Arranges for saved checkpoints to be printed, if `print_saved` is set. Lightning calls this."""
        # A callback's save hook runs before the module's, and not at all when only weights are saved. So the
        # strategy's method is wrapped instead.
        if self._print_saved:
            trainer.strategy.save_checkpoint = _PrintThenSave(trainer.strategy)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Warns of tensors that did not move with the module's weights. Lightning calls this."""
        strays = audit(pl_module, *trainer.optimizers).strays
        if not strays:
            return
        lines = [f"{type(pl_module).__name__} has tensors that did not move with its weights:"]
        lines += [f"{r.path} is on {r.device}, but belongs on {r.belongs_on}" for r in strays[:_MAX_STRAYS]]
        if len(strays) > _MAX_STRAYS:
            lines.append(f"and {len(strays) - _MAX_STRAYS} more")
        lines.append("Register them as buffers, or make the module that holds them a ferry.Movable.")
        warn(["\n  ".join(lines)])

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Adds the note of `ferry.explain` to an error about devices. Lightning calls this."""
        # This cannot wait, because teardown is about to move the model back to the CPU.
        add_explanation(exception, [pl_module, *trainer.optimizers])


class _PrintThenSave:
    """Wraps a strategy's `save_checkpoint`. Unlike a closure, it can be pickled with the trainer."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def __call__(self, checkpoint: dict[str, Any], filepath: object, *args: Any, **kwargs: Any) -> None:
        if self._strategy.is_global_zero:
            print(f"Saving {filepath}:\n{_inventory(checkpoint)}", flush=True)
        type(self._strategy).save_checkpoint(self._strategy, checkpoint, filepath, *args, **kwargs)


def _inventory(checkpoint: dict[str, Any]) -> Inventory:
    try:
        return Inventory(capture(checkpoint, (), None).inventory())
    except Exception:  # If something cannot be pickled, the save itself reports it or drops it.
        return audit(checkpoint)
