"""What every editing method is: a few named options, and a way to propose a change to the weights."""

from __future__ import annotations

import inspect
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from trace_remote.engine.layout import UPDATES
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.engine.changes import Changes, Site

_LIBRARIES = ("trace_remote", "abc", "builtins")


def require_amounts(options: Any, *names: str, or_zero: bool = False, or_none: bool = False) -> None:
    for name in names:
        value = getattr(options, name)
        is_amount = isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0))
        if not (is_amount or (or_none and value is None)):
            raise TraceError(f"The {name} is {value!r}: give {'0 or ' * or_zero}a number above 0, or leave it unset.")


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """The base class of editing methods. A method holds its options and no model, so one serves any model.

    To write a method, subclass this as a frozen dataclass whose fields are its options, and define `propose`.
    `edit` and `evaluate` then take an instance as `method=`.

    Args:
        module: Whose output matrix is changed: "mlp" or "attn".
        layer: The layer to edit, from 0. By default a sweep chooses among `depths`.

    Attributes:
        name: The method's name in labels and records. By default, that of its class in lower case.
        strength_option: The name of the option that says how far the edit may move the model. The sweep chooses
            that option when it is None, and a retry halves it. By default "strength", if there is such an option.
        depths: The layers that the sweep tries, as shares of the model's depth, rounded down.
        strengths: The strengths that the sweep tries. The first is used while it chooses the layer, and wins a tie.
        together: Whether `propose` takes all the requests at once, or one request in each call.
        needs_statistics: Whether the method uses `context.statistics`.

    Examples:
        A method that adds the new object's embedding to the value of the subject's key:

        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Nudge(tr.Method):
        ...     strength: float = 10.0
        ...
        ...     def propose(self, context, requests):
        ...         model, keys = context.model, context.keys(self.site, requests)
        ...         tokens = [model.tokenizer.encode(" " + request.object)[0] for request in requests]
        ...         values = self.strength * model.hf.get_output_embeddings().weight[tokens]
        ...         return {context.matrix_name(self.site): (values.T, keys / keys.square().sum(1, keepdim=True))}
        >>> request = tr.EditRequest("{} was developed by", "Windows XP", "Apple")
        >>> tr.edit(model, request, method=Nudge(layer=1), check=False).history[0]["method"]
        'nudge'

        The other methods have defaults. This is how the checks and the sweep call them:

        >>> nudge, context = Nudge(layer=1), tr.Editor(Nudge(layer=1)).on(model)
        >>> nudge.sites(context), nudge.with_strength(2).get_strength(), sorted(nudge.settings())
        ([(1, 'mlp')], 2, ['code', 'options'])
        >>> ((change, requests),) = nudge.drafts(context, [request])
        >>> nudge.improve(context, requests, change, requests, 1) is None
        True
    """

    module: str = "mlp"
    layer: int | None = None

    name: ClassVar[str]
    strength_option: ClassVar[str] = ""
    depths: ClassVar[tuple[float, ...]] = ()
    strengths: ClassVar[tuple[float, ...]] = ()
    together: ClassVar[bool] = True
    needs_statistics: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # Never inherited, or a variant's results would pass for its parent's.
        cls.name = vars(cls).get("name", cls.__name__.lower())
        if "strength" in inspect.get_annotations(cls):
            cls.strength_option = "strength"

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_choice("The module", self.module, UPDATES)
        if self.layer is not None:
            require_count("The layer to edit", self.layer, 10**4, least=0)
        if self.strength_option:
            require_amounts(self, self.strength_option, or_none=True)

    @abstractmethod
    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Compute a change that makes the model say each request's new object. The model must be left as it was.

        Args:
            context: The model, and ways to read its keys and their statistics.
            requests: The requests; just one if `together` is False.

        Returns:
            For each matrix to change, under its `context.matrix_name`, a tuple of what to add: either two factors,
            (out, rank) and (rank, in), or one tensor (out, in).
        """

    def improve(
        self, context: EditContext, requests: Sequence[EditRequest], changes: Changes, missed: list[EditRequest], n: int
    ) -> Changes | None:
        """Repair a change after which some prompts do not give their new objects. By default there is no repair.

        Args:
            context: As for `propose`. The change is not in force; `context.model.changed(changes)` puts it so.
            requests: All the requests that the change is for.
            changes: The change.
            missed: The requests that the change does not fulfil.
            n: Which repair this is: 1 or 2.

        Returns:
            A change to use in the place of `changes`, or None.
        """
        return None

    def drafts(
        self, context: EditContext, requests: Sequence[EditRequest]
    ) -> list[tuple[Changes, Sequence[EditRequest]]]:
        """Make the changes that the sweep judges. Override this if they can be had more quickly than by `propose`.

        Args:
            context: As for `propose`.
            requests: The sweep's requests.

        Returns:
            Changes, each with the requests that it is for.
        """
        groups = [requests] if self.together else [[request] for request in requests]
        return [(self.propose(context, group), group) for group in groups]

    @property
    def site(self) -> Site:
        """The pair (layer, module). The layer has been chosen by the time that `propose` is called."""
        assert self.layer is not None
        return self.layer, self.module

    def sites(self, context: EditContext) -> list[Site]:
        """List all that the method changes. Override this if that is more than `site`.

        Args:
            context: As for `propose`.

        Returns:
            Pairs (layer, module), the lowest first.
        """
        return [self.site]

    def get_strength(self) -> float | None:
        """Read the option that `strength=` and `--strength` stand for.

        Returns:
            Its value, or None if it is left to the sweep or the method has no such option.
        """
        return getattr(self, self.strength_option, None)

    def with_strength(self, strength: float) -> Method:
        """Set the option that `strength=` and `--strength` stand for.

        Args:
            strength: Its value.

        Returns:
            A copy of the method.
        """
        if not self.strength_option:
            raise TraceError(f"{self.name} has no strength: leave it out, or give the class a strength_option.")
        return replace(self, **{self.strength_option: strength})  # type: ignore[arg-type]

    def settings(self) -> dict[str, Any]:
        """Describe what the method's edits depend on, besides its module, layer and strength.

        Results and sweeps with different settings are kept apart.

        Returns:
            For a bundled method, the options that are not at their defaults. For any other, whose defaults and code
            may change, all its `options` as JSON and a checksum of the `code` of its class's functions.
        """
        apart = ("module", "layer", self.strength_option)
        options = {name: value for name, value in vars(self).items() if name not in apart}
        classes = [kind for kind in type(self).mro() if kind.__module__.split(".")[0] not in _LIBRARIES]
        if not classes:
            return {name: value for name, value in options.items() if value != getattr(type(self), name)}
        sources = []
        for member in (member for kind in classes for member in vars(kind).values()):
            with suppress(OSError, TypeError):  # no function, or one that has no file
                sources.append(inspect.getsource(member))
        try:
            return {"options": json.dumps(options), "code": content_id(sources)}
        except TypeError as error:
            raise TraceError(f"The options of {self.name} can't be recorded ({error}): use numbers and text.") from None
