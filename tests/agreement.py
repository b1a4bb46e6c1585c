"""Hold the package's results against the oracle's."""

import numpy as np
import torch

import trace_remote as tr

UPDATES = ("attn", "mlp")
NOISE = tr.Noise(std=0.7, samples=3, shared=True)


def traced(oracle, tokenizer, fact, noise=NOISE):
    """The oracle's view of a fact, with spans found by tokenising prefixes and not from offsets."""
    start, end = fact.subject_span

    def count(text):
        return len(tokenizer(text)["input_ids"])

    ids, split = tokenizer(fact.text)["input_ids"], count(fact.prompt)
    span = (count(fact.prompt[:start].rstrip()), count(fact.prompt[:end]))
    return oracle.fact(ids[:split], ids[split:], span, noise.std, noise.samples, noise.seed)


def close(actual, expected):
    # A random model's probabilities are tiny, so only a relative tolerance means anything.
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0)


def own(dataset, fact):
    one = dataset.isel(model=0).sel(prompt=fact.id)
    return one.isel(position=slice(int(one.n_tokens)))


def assert_restoration(result, truth, window):
    p = truth.p()
    close(result.p_clean, p[0])
    close(result.p_corrupted, p[1:].mean())
    expected = truth.grid(truth.restored, window)
    assert abs(np.log(expected / p[1:].mean())).max(axis=(1, 2)).min() > 0.05, (
        "the patches are too weak to test anything"
    )
    close(result.p_restored, expected)
    if "p_held" in result:
        close(result.p_held, truth.grid(truth.held, window))


def assert_severing(result, truth, pinned=None):
    layers = range(truth.layers)
    close(result.p_unsevered, [truth.restored("hidden", truth.span[1] - 1, layer) for layer in layers])
    close(result.p_severed, [[truth.severed(module, layer, pinned) for layer in layers] for module in UPDATES])
    alone = [[np.nan] + [truth.severed(module, layer - 1, [layer]) for layer in layers[1:]] for module in UPDATES]
    close(result.p_severed_alone, alone)


def assert_knockout(result, truth, model, span, positions="subject_last", readout="subject_last"):
    subject_last = truth.span[1] - 1
    where = [subject_last] if positions == "subject_last" else list(range(len(truth.prompt)))
    read = subject_last if readout == "subject_last" else -1
    vocabulary = np.array(model.tokens.texts(range(model.layout["vocabulary"])), dtype=object)

    def assert_top(tokens, logits):
        # Tokens whose logits tie to within rounding may change places.
        best = logits.topk(len(tokens)).values
        for token, logit in zip(tokens, best, strict=True):
            assert token in vocabulary[torch.isclose(logits, logit, rtol=0, atol=1e-3).numpy()]

    assert_top(result.top_tokens_clean.values, truth.knocked_out("mlp", [], where, read))
    for module in UPDATES:
        for layer in range(truth.layers):
            logits = truth.knocked_out(module, range(layer, min(layer + span, truth.layers)), where, read)
            assert_top(result.top_tokens.sel(module=module, layer=layer).values, logits)
