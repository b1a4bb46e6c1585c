"""Windows of layers, which experiments patch and analyses have to know the reach of."""

FIFTH = "fifth"


def window_size(window: int | str, layers: int) -> int:
    return max(1, round(layers / 5)) if window == FIFTH else int(window)


def window_at(layer: int, window: int | str, layers: int) -> tuple[int, int]:
    """The first layer of a window around this one, and one past its last."""
    size = window_size(window, layers)
    return max(0, layer - size // 2), min(layers, layer + (size + 1) // 2)


def early_layers(layers: int) -> int:
    """How many count as early: the first half."""
    return max(1, layers // 2)
