"""Which patches can't change what a model predicts, whatever its weights."""

from __future__ import annotations

from collections.abc import Iterable

from trace_remote.engine.patching.branches import READ_BY_LATER_TOKENS, SITE_OF_PART, WireBranch, WirePatch

_IN_ORDER = ("qkv", "mamba", "attn", "mlp", "experts", "shared_mlp", "per_layer_input", "hidden")


def why_idle(patches: Iterable[WirePatch], branch: WireBranch, subject_start: int, last: int, layers: int) -> str:
    """Why none of these patches of a branch can have an effect, and what to write instead; "" if one can.

    Every patch is of one layer. A *pin* writes the value that the unpatched run has there. It counts as having an
    effect wherever it follows a patch that changes something.
    """
    run, whole = branch

    def is_pin(patch: WirePatch) -> bool:
        return patch[4] == run or (patch[4] in ("clean", "corrupted") and patch[1] < subject_start)

    first_change: dict[int, tuple[int, int]] = {}
    for patch in whole:
        if not is_pin(patch):
            first_change[patch[1]] = min(_depth(patch), first_change.get(patch[1], _depth(patch)))
    replaced_states = {patch[1:3] for patch in whole if patch[0] == "hidden" and patch[4][0] != "+"}
    keyed = [patch for patch in whole if patch[0][0] in READ_BY_LATER_TOKENS and not is_pin(patch)]

    def follows_change(patch: WirePatch) -> bool:
        if any(key[1] < patch[1] and _depth(key) < _depth(patch) for key in keyed):
            return True
        # Any other change reaches later tokens only through the attention of a later layer.
        return any(
            depth < _depth(patch) if position == patch[1] else position < patch[1] and depth[0] < patch[2]
            for position, depth in first_change.items()
        )

    def reason(patch: WirePatch) -> str:
        module, position, layer, _, source = patch
        if is_pin(patch) and follows_change(patch):
            return ""
        if source == run:
            return f"the {run} run has that value there already, so put the patch after one that changes it"
        if is_pin(patch):
            return "the clean and corrupted runs are the same before the subject, so choose a token from the subject on"
        if module[0] in READ_BY_LATER_TOKENS:
            return ""
        if layer == layers - 1 and position < last:
            return "nothing reads the last layer before the last token, so choose an earlier layer or positions='last'"
        if module != "hidden" and (position, layer) in replaced_states:
            return "its patch of hidden replaces that layer's whole output at that token, so keep one of the two"
        return ""

    found = ""
    for patch in patches:
        if not (found := reason(patch)):
            break
    return found


def _depth(patch: WirePatch) -> tuple[int, int]:
    """Sorts patches of one token in the order in which they are made."""
    return patch[2], _IN_ORDER.index(patch[0] if isinstance(patch[0], str) else SITE_OF_PART[patch[0][0]])
