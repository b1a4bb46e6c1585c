"""MEND and KnowledgeEditor as their papers print them, with whole matrices, one text at a time, in float64.

It shares no code with the package: an editor's weights come from its file.
"""

import copy

import torch
from torch.func import functional_call


class Oracle:
    def __init__(self, hf, tokenizer, matrices):
        self.hf, self.tokenizer, self.matrices = copy.deepcopy(hf).double(), tokenizer, matrices

    def ids(self, request):
        prompt = self.tokenizer(request.prompt).input_ids
        return prompt, self.tokenizer(request.text).input_ids[len(prompt) :]

    def turned(self, name, matrix):
        """Between (out, in) and the way in which the module stores its weight."""
        return matrix.T if type(self.hf.get_submodule(name)).__name__ == "Conv1D" else matrix

    def log_p(self, prompt, target, updates=()):
        weights = {
            f"{name}.weight": self.hf.get_submodule(name).weight + self.turned(name, update)
            for name, update in zip(self.matrices, updates, strict=False)
        }
        logits = functional_call(self.hf, weights, (torch.tensor([prompt + target]),)).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(1)

    def nll(self, prompt, target, updates=()):
        return torch.nn.functional.nll_loss(self.log_p(prompt, target, updates), torch.tensor(target))

    def kl(self, prompt, target, updates):
        edited, base = self.log_p(prompt, target, updates), self.log_p(prompt, target).detach()
        return torch.nn.functional.kl_div(edited, base, log_target=True, reduction="batchmean")

    def gradients(self, prompt, target):
        weights = [self.hf.get_submodule(name).weight for name in self.matrices]
        return list(
            map(self.turned, self.matrices, torch.autograd.grad(self.nll(prompt, target), weights), strict=True)
        )

    def mend(self, weights, prompt, target):
        calls = []
        hooks = [
            self.hf.get_submodule(name).register_forward_hook(lambda _, u, out: calls.append((u[0], out)))
            for name in self.matrices
        ]
        loss = self.nll(prompt, target)
        for hook in hooks:
            hook.remove()
        updates = []
        for matrix, (us, out) in enumerate(calls):
            (deltas,), total = torch.autograd.grad(loss, out, retain_graph=True), 0
            for u, delta in zip(us.detach().flatten(0, -2), deltas.flatten(0, -2), strict=True):
                if u.any() and delta.any():
                    z = (torch.cat([delta, u]) - weights["transforms.0.mean"]) / weights["transforms.0.deviation"]
                    for block in ("transforms.0.blocks.0", "transforms.0.blocks.1"):
                        big_u, big_v, b, s, o = (
                            weights[f"{block}.{name}"] for name in ("up", "down", "bias", "scale", "offset")
                        )
                        z = z + (s[matrix] * (big_u @ big_v @ z / len(z) ** 0.5 + b) + o[matrix]).relu()
                    total = total + torch.outer(z[: len(delta)], z[len(delta) :])
            updates.append(-_step(weights, matrix) * total)
        return updates

    def ke(self, weights, prompt, target):
        def plain(text):
            return self.tokenizer(text, add_special_tokens=False).input_ids

        old = self.log_p(prompt, target).argmax(1).tolist()
        tokens = self.hf.get_input_embeddings()(torch.tensor(old + plain(" >>") + target + plain(" ||") + prompt))
        tokens = (tokens - tokens.mean(1, True)) / (tokens.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        ends = torch.cat([_lstm(weights, "l0", tokens), _lstm(weights, "l0_reverse", tokens.flip(0))])
        summary = (weights["summary.weight"] @ ends + weights["summary.bias"]).tanh()
        updates = []
        for matrix, gradient in enumerate(self.gradients(prompt, target)):
            n, m = gradient.shape
            head = _normed(weights, f"heads.{matrix}.2", _normed(weights, f"heads.{matrix}.0", summary).tanh())
            alpha, gamma, beta, zeta, e = head.split([n, n, m, m, 1])
            alpha = alpha * m * _step(weights, matrix) / weights["typical"][matrix]
            update = torch.outer(beta.softmax(0), alpha) * gradient.T + torch.outer(zeta.softmax(0), gamma)
            updates.append(e.sigmoid() * update.T)
        return updates


def _step(weights, matrix):
    return 1e-4 * (30 * weights["step_exponents"][matrix]).exp()


def _normed(weights, name, x):
    length, direction = (weights[f"{name}.parametrizations.weight.original{part}"] for part in (0, 1))
    return length * direction / direction.norm(dim=1, keepdim=True) @ x + weights[f"{name}.bias"]


def _lstm(weights, name, tokens):
    w_x, w_h, b_x, b_h = (weights[f"reader.{kind}_{name}"] for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    h = c = torch.zeros(w_h.shape[1], dtype=torch.float64)
    for x in tokens:
        i, f, g, o = (w_x @ x + b_x + w_h @ h + b_h).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h
