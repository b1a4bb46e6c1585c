"""Seeded inputs for `run.py`: prompts of a given length, cut from the bundled paragraphs, and CounterFact records."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers

import trace_remote as tr
from trace_remote.engine.text.scoring import score_texts

COUNTERFACT = Path(__file__).parents[2] / "shared" / "data" / "counterfact.json"
NOISE = tr.Noise(std=0.4, shared=True)


class Inputs:
    def __init__(self, name, seed, cells, layer, folder):
        self.name, self.seed, self.cells, self.folder = name, seed, cells, Path(folder)
        self.model = tr.load(name, device_map="cpu")
        self.stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.layer = self.model.layers // 4 if layer is None else layer
        self._words = " ".join(text for _, text in tr.read_corpus("builtin")).split()
        self._subjects = sorted({fact.subject for fact in tr.read_facts("builtin")})
        self._known = {}
        tr.restore(self.model, self.facts(1, 5), positions="subject_last", noise=NOISE)  # every side is timed warm

    def facts(self, count, tokens=None):
        """Known facts: of that many tokens with the subject first, or else of 5 to 20 with the subject anywhere."""
        known = self._known.setdefault(tokens, [])
        while len(known) < count:
            chance = np.random.default_rng([self.seed, tokens or 0, len(known)])
            drafts = [self._draft(chance, tokens) for _ in range(2 + (count - len(known)) * 11 // 10)]
            known += tr.known(self.model, self._answered(drafts), None)
        return known[:count]

    def _draft(self, chance, tokens):
        length = tokens or chance.integers(5, 21)
        while True:
            start, before = chance.integers(len(self._words) - 200), 0 if tokens else chance.integers(length // 2)
            words, subject = self._words[start : start + length], str(chance.choice(self._subjects))
            words.insert(before, "{}")
            while len(self.model.tokens.plain(" ".join(words).format(subject))) > length and len(words) > before + 2:
                words.pop()
            draft = tr.Fact(" ".join(words), subject, "?")
            if len(self.model.tokens.plain(draft.prompt)) == length:
                return draft

    def _answered(self, drafts):
        """With the model's next token as the object."""
        texts = [(self.model.tokens.leading + self.model.tokens.plain(draft.prompt), [0]) for draft in drafts]
        top = self.model.tokens.texts(likeliest for _, (likeliest,) in self.model.compute(score_texts, texts))
        return [
            tr.Fact(draft.prompt, draft.subject, token, subject_at=draft.subject_at)
            for draft, token in zip(drafts, top, strict=True)
            if token.strip()
        ]

    def file(self, facts):
        path = self.folder / f"facts-{facts[0].id}-{len(facts)}.json"
        records = [
            {"prompt": fact.prompt[: fact.subject_at] + "{}" + fact.prompt[fact.subject_span[1] :]}
            | {"subject": fact.subject, "object": fact.object}
            for fact in facts
        ]
        path.write_text(json.dumps(records))
        return path

    @cached_property
    def _records(self):
        records = json.loads(COUNTERFACT.read_bytes())
        return [records[index] for index in np.random.default_rng(self.seed).permutation(len(records))]

    def requests(self, count, first=0):
        """Some records, and a file of them."""
        path = self.folder / f"requests-{first}-{count}.json"
        path.write_text(json.dumps(self._records[first : first + count]))
        return tr.read_edits(path), path

    def sample(self, items, count=None):
        order = np.random.default_rng(self.seed).permutation(len(items))
        return [items[index] for index in np.resize(order, count or self.cells)]
