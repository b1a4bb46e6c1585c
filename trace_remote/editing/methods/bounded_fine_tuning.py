"""FT+L: fine-tuning in which no weight may move far."""

from dataclasses import dataclass

from trace_remote.editing.methods.fine_tuning import FineTuning


@dataclass(frozen=True, kw_only=True)
class BoundedFineTuning(FineTuning):
    """Fine-tuning with a bound on the change of each weight: the ROME paper's FT+L. Its name is "ft-l".

    Args:
        module: Whose output matrix is changed: "mlp" or "attn".
        layer: The layer to edit, from 0. By default a sweep chooses it.
        rate: Adam's learning rate. By default, a quarter of the bound.
        steps: The most steps of Adam. Each repair starts again with twice as many.
        stop_below: The loss below which every request must be for the descent to stop early.
        bound: The most that any weight may change. By default a sweep chooses it. FT+L's `strength` is this bound in
            thousandths, so `strength=2` is `bound=2e-3`.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method=tr.BoundedFineTuning(layer=3, bound=2e-3, steps=6), check=False)
        >>> (change,) = edit.changes["transformer.h.3.mlp.c_proj"]
        >>> round(float(change.abs().max()), 6)
        0.002
    """

    bound: float | None = None

    name = "ft-l"
    strength_option = "bound"
    strengths = (2.0, 0.5, 8.0)

    def _rate_and_bound(self) -> tuple[float, float]:
        assert self.bound is not None
        return self.rate or self.bound / 4, self.bound
