"""Windows of layers, which experiments patch and analyses have to know the reach of."""

FIFTH = "fifth"


def window_size(window: int | str, layers: int) -> int:
    return max(1, round(layers / 5)) if window == FIFTH else int(window)


def window_at(layer: int, window: int | str, layers: int) -> tuple[int, int]:
    """The first layer of a window around this one, and one past its last."""
    size = window_size(window, layers)
    return max(0, layer - size // 2), min(layers, layer + (size + 1) // 2)


def layers_around(layer: int, window: int | str, layers: int) -> range:
    """Give the layers of a window around one layer, as restoration takes them.

    Args:
        layer: The layer in the middle.
        window: How many layers the window has, or "fifth" for a fifth of the model's.
        layers: How many layers the model has. The window is cut off at both ends of the model.

    Returns:
        The layers, to pass to a `Patch`.

    Examples:
        >>> tr.layers_around(1, 5, 12)
        range(0, 4)
    """
    return range(*window_at(layer, window, layers))


def early_layers(layers: int) -> int:
    """How many count as early: the first half."""
    return max(1, layers // 2)


def stages(layers: int) -> dict[str, range]:
    """The groups of layers that the controls restore together."""
    half = early_layers(layers)
    return {"first": range(1), "later": range(1, half), "early": range(half), "late": range(half, layers)}
