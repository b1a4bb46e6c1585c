"""The plain way to do each thing, in stock PyTorch. Each gives its seconds, scaled up from a seeded sample."""

import importlib.util
from unittest import mock

import numpy as np
import torch
import transformers
from common import MODULES, edit_oracle, oracle_fact, seconds
from inputs import NOISE
from torch.nn.utils.rnn import pad_sequence

from trace_remote.analysis.words import content_words, embed, token_word
from trace_remote.editing.methods.value_editing import FEW_PREFIXES
from trace_remote.editing.scoring import continuations
from trace_remote.editing.texts import prefixes
from trace_remote.engine.changes import projection_path


def scaled(work, sample, total):
    work(sample[0])
    return seconds(lambda: [work(item) for item in sample])[0] * total / len(sample)


def _passes(inputs, facts):
    """Fewer are timed where each takes long."""
    return max(3, inputs.cells * 20 // max(20, len(inputs.model.tokens.plain(facts[0].prompt))))


def forward_passes(inputs, facts, cells, noisy):
    """One pass for each of a fact's cells: of 11 rows if there is noise, else of one. A hook's own time is left out."""
    sample = inputs.sample(facts, _passes(inputs, facts) * (1 if noisy else 3))
    truths = [oracle_fact(inputs.stock, inputs.model.tokenizer, fact, NOISE) for fact in sample]
    work = (lambda truth: truth.p()) if noisy else (lambda truth: truth.oracle.logits(truth.prompt)[0, -1].softmax(0))
    return scaled(work, truths, len(facts) * cells)


def restoration(inputs, fact, result):
    """The ROME authors' method, on the cells that `result` has. It must agree with them."""
    truth = oracle_fact(inputs.stock, inputs.model.tokenizer, fact, NOISE)
    found = result.p_restored.values[0, 0]
    cells = np.argwhere(np.isfinite(found))

    def work(cell):
        np.testing.assert_allclose(found[tuple(cell)], truth.restored(MODULES[cell[0]], *cell[1:]), 0, 2e-5)

    return scaled(work, inputs.sample(cells, _passes(inputs, [fact])), len(cells))


def causal_tracer(inputs, fact):
    """From one layer's cells of each module, each with the extra cell of its corrupted run."""
    if not importlib.util.find_spec("causal_tracer"):
        return None
    from causal_tracer import CausalTracer

    tokenizer, layers = transformers.AutoTokenizer.from_pretrained(inputs.name), inputs.model.layers
    tokenizer.pad_token, tokens = tokenizer.eos_token, len(tokenizer(fact.prompt)["input_ids"])
    tracer = CausalTracer(inputs.stock, tokenizer, noise=NOISE.std, device=torch.device("cpu"))
    options = {"start_layer": layers // 2, "end_layer": layers // 2 + 1, "samples": NOISE.samples}
    took = sum(
        seconds(tracer.calculate_hidden_flow, fact.prompt, fact.subject, kind, window=window, **options)[0]
        for kind, window in {"hidden": 1, "attention": 10, "mlp": 10}.items()
    )
    return took * (tokens * layers + 1) / (tokens + 1)


def objects_rate(inputs, knockout, paragraphs):
    """Embed each subject's words once, and the top words of each cell."""

    def work(index):
        theirs = embed(sorted(content_words(paragraphs[knockout.subject.values[index]])))
        for tokens in knockout.top_tokens.values[0, index].reshape(-1, knockout.sizes["rank"]):
            (embed([word for word in map(token_word, tokens) if word][:50]) @ theirs.T).max(1)

    return scaled(work, inputs.sample(range(knockout.sizes["prompt"]), 2), knockout.sizes["prompt"])


def statistics(inputs, paragraphs, tokens):
    """Padded batches of 16 paragraphs through the whole model."""
    projection = inputs.stock.get_submodule(projection_path(inputs.model.layout, (inputs.layer, "mlp")))
    texts = [inputs.model.tokens.plain(text)[:128] for text in inputs.sample(paragraphs, 32)]

    def work(batch):
        keys = edit_oracle.seen(inputs.stock, projection, batch)[0]
        keys = torch.cat([row[: len(text)] for row, text in zip(keys, batch, strict=True)])
        return torch.nn.functional.linear(keys.T, keys.T)

    return scaled(work, [texts[:16], texts[16:]], 2 * tokens / sum(map(len, texts)))


def editor(inputs, method, requests):
    """The authors' method on the first request, with our prompts, layers and statistics. C's inverse is not timed."""
    layout, kind = inputs.model.layout, type(method.method).__name__
    openings = (
        prefixes(inputs.model) if kind == "Rome" else prefixes(inputs.model)[FEW_PREFIXES] if kind == "Memit" else ()
    )
    request = edit_oracle.Request(inputs.model.tokenizer, requests[0], openings)
    hf = inputs.stock
    projection = hf.get_submodule(projection_path(layout, method.method.site))
    if kind == "Rome":
        inverse = method.statistics.solve(
            method.method.site, torch.eye(edit_oracle.matrix(projection).shape[1])
        ).float()
        took, _ = seconds(edit_oracle.rome, hf, projection, request, inverse, method.strength, "prompt")
    elif kind == "Memit":  # its targets alone, which are most of its work
        block = hf.get_submodule(layout["hidden"][method.method.layer])
        norm = request.at_subject(hf, block)[1].mean(0).norm()
        took, _ = seconds(edit_oracle.shift, hf, block, request, norm, method.strength)
    else:
        rate, bound = method.method._rate_and_bound()
        with mock.patch.dict(projection._parameters, weight=projection.weight.detach().clone()):
            took, _ = seconds(edit_oracle.fine_tune, hf, projection, request, rate, bound)
    return took * len(requests)


@torch.no_grad()
def scoring(inputs, requests):
    """One padded batch for each record, with both objects after each prompt."""

    def work(request):
        texts = continuations(inputs.model, [request]).values()
        ids = pad_sequence([torch.tensor(given + scored) for given, scored in texts], batch_first=True)
        for logits, (given, scored) in zip(inputs.stock(ids, use_cache=False).logits, texts, strict=True):
            logits[len(given) - 1 :][: len(scored)].log_softmax(1)[range(len(scored)), scored].mean()

    return scaled(work, inputs.sample(requests, min(4, len(requests))), len(requests))


@torch.no_grad()
def generation(inputs, requests):
    """`scoring`, and transformers' own sampling for each record's prompts as one batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(list(requests[0].generation_prompts), padding=True, return_tensors="pt")
    options = {"do_sample": True, "top_k": 5, "max_length": 100, "min_length": 100}
    took, _ = seconds(inputs.stock.generate, **batch, **options, pad_token_id=tokenizer.eos_token_id)
    return took * len(requests) + scoring(inputs, requests)
