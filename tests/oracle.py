"""The ROME authors' method in plain PyTorch hooks: one whole forward pass for each cell.

It shares no code with the package and is told every module's name, so it is independent truth for the tests, and the
baseline for the benchmarks.
"""

from contextlib import ExitStack

import numpy as np
import torch

MODULES = ("hidden", "attn", "mlp")


def _tensor(output):
    return output[0] if isinstance(output, tuple | list) else output


class Oracle:
    def __init__(self, hf, blocks, attn=None, mlp=None, **others):
        """Terms are given by their paths from a block. "a|b" means whichever of the two it has, and "a:Kind" counts
        only if the module's class has that in its name."""
        self.hf = hf
        hidden = list(hf.get_submodule(blocks))

        def child(block, paths):
            names = dict(block.named_modules())
            choices = (path.partition(":") for path in paths.split("|"))
            return next(
                (names[path] for path, _, kind in choices if path in names and kind in type(names[path]).__name__), None
            )

        terms = {"attn": attn, "mlp": mlp, **others}
        self.sites = {"hidden": hidden}
        self.sites |= {name: [child(block, paths) for block in hidden] for name, paths in terms.items() if paths}
        self.layers = len(hidden)

    @torch.no_grad()
    def logits(self, ids, span=(0, 0), noise=None, edits=()):
        """Row 0 is clean, and each other has a noise sample. An edit is (module, layer, function of the states)."""
        rows = 1 if noise is None else 1 + len(noise)

        def corrupt(module, inputs, output):
            if noise is not None:
                output[1:, span[0] : span[1]] += noise.to(output.device)

        def hook(edit):
            def apply(module, inputs, output):
                states = _tensor(output)
                # Gemma 3n hands on several streams, which it puts before the rows.
                edit(states.movedim(0, 2) if states.ndim == 4 else states.view(rows, len(ids), -1))

            return apply

        with ExitStack() as stack:
            stack.enter_context(self.hf.get_input_embeddings().register_forward_hook(corrupt))
            for module, layer, edit in edits:
                stack.enter_context(self.sites[module][layer].register_forward_hook(hook(edit)))
            return self.hf(input_ids=torch.tensor([ids] * rows, device=self.hf.device), use_cache=False).logits

    def fact(self, prompt, answer, span, std=0.0, samples=10, seed=1):
        width = self.hf.get_input_embeddings().weight.shape[1]
        draws = np.random.RandomState(seed).randn(samples, span[1] - span[0], width)
        return TracedFact(self, list(prompt), list(answer), span, torch.from_numpy(std * draws))


class TracedFact:
    def __init__(self, oracle, prompt, answer, span, noise):
        self.oracle, self.prompt, self.answer, self.span, self.noise = oracle, prompt, answer, span, noise
        self.layers = oracle.layers

    def p(self, edits=()):
        """The object's probability in each row."""
        logits = self.oracle.logits(self.prompt + self.answer[:-1], self.span, self.noise, edits)
        probabilities = logits[:, len(self.prompt) - 1 :].float().softmax(-1)
        return probabilities[:, range(len(self.answer)), self.answer].prod(1).cpu().numpy()

    def window(self, module, layer, width):
        if module == "hidden":
            return [layer]
        return range(max(0, layer - width // 2), min(self.layers, layer - (-width // 2)))

    def _restoring(self, module, position, layers):
        def restore(states):
            states[1:, position] = states[0, position]

        return [(module, layer, restore) for layer in layers]

    def _pinning(self, module, position, layers):
        """Edits that write the corrupted run's states, sample by sample."""
        seen = {}

        def record(layer):
            return lambda states: seen.update({layer: states[1:, position].clone()})

        def pin(layer):
            return lambda states: states[1:, position].copy_(seen[layer])

        self.p([(module, layer, record(layer)) for layer in layers])
        return [(module, layer, pin(layer)) for layer in layers]

    def restored(self, module, position, layer, window=10):
        return self.p(self._restoring(module, position, self.window(module, layer, window)))[1:].mean()

    def held(self, module, position, layer, window=10):
        pins = self._pinning(module, position, self.window(module, layer, window))
        clean = TracedFact(self.oracle, self.prompt, self.answer, self.span, 0 * self.noise)
        return clean.p(pins)[1:].mean()

    def severed(self, module, layer, pinned=None):
        position = self.span[1] - 1
        pins = self._pinning(module, position, range(self.layers) if pinned is None else pinned)
        return self.p(pins + self._restoring("hidden", position, [layer]))[1:].mean()

    def knocked_out(self, module, layers, positions, read):
        """The logits at `read`."""

        def zero(states):
            states[:, positions] = 0

        return self.oracle.logits(self.prompt, edits=[(module, layer, zero) for layer in layers])[0, read].float().cpu()

    def grid(self, measure, window=10):
        """(module, position, layer) of `restored` or `held`."""
        cells = (len(MODULES), len(self.prompt), self.layers)
        values = [measure(MODULES[module], position, layer, window) for module, position, layer in np.ndindex(cells)]
        return np.reshape(values, cells)
