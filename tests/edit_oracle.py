"""The published editing methods in plain PyTorch hooks: whole padded passes, and the formulas as they are printed.

It shares no code with the package, so it is independent truth for the tests, and the baseline for the benchmarks.
"""

import copy

import torch
from torch.nn.utils.rnn import pad_sequence


def matrix(module):
    """(out, in), sharing the weight's memory."""
    return module.weight.data.T if type(module).__name__ == "Conv1D" else module.weight.data


def _tensor(output):
    return output[0] if isinstance(output, tuple | list) else output


def _batch(hf, rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(hf.device)


@torch.no_grad()
def seen(hf, module, rows):
    """The module's input and output, (row, token, ...)."""
    found, ids = [], _batch(hf, rows)
    with module.register_forward_hook(lambda _, inputs, output: found.extend([inputs[0], _tensor(output)])):
        hf.base_model(input_ids=ids, use_cache=False)
    return [values.reshape(*ids.shape, -1) for values in found]


def moment(hf, projection, texts):
    keys = torch.cat([seen(hf, projection, [text])[0][0] for text in texts]).double()
    return keys.T @ keys / len(keys)


class Request:
    def __init__(self, tokenizer, request, prefixes):
        def ids(text):
            return tokenizer(text)["input_ids"]

        through_subject = request.prompt[: request.subject_span[1]]
        self.target = ids(request.text)[len(ids(request.prompt)) :]
        self.prompts = [ids(prefix + request.prompt) for prefix in ("", *prefixes)]
        self.lasts = [len(ids(prefix + through_subject)) - 1 for prefix in ("", *prefixes)]
        self.essence, self.essence_last = ids(f"{request.subject} is a"), len(ids(request.subject)) - 1

    def at_subject(self, hf, module):
        return [values[range(len(self.lasts)), list(self.lasts)] for values in seen(hf, module, self.prompts)]


def shift(hf, module, request, norm, clamp, steps=20, rate=0.5, reader=None, stop_after=None):
    """What to add to the module's output at the last subject token.

    With a `reader`, each token from there on gets that times the product of its key with the reader.
    """
    ids = _batch(hf, [prompt + request.target[:-1] for prompt in request.prompts] + [request.essence])
    lasts = [*request.lasts, request.essence_last]
    delta = torch.zeros(hf.config.get_text_config().hidden_size, device=hf.device, requires_grad=True)
    where = torch.nn.functional.one_hot(torch.tensor(lasts), ids.shape[1]).to(hf.device)[..., None]

    def add(_, inputs, output):
        shares = where if reader is None else where.cumsum(1) * (inputs[0].reshape(*ids.shape, -1) @ reader[:, None])
        moved = _tensor(output) + (shares * delta).reshape(_tensor(output).shape).to(_tensor(output))
        return (moved, *output[1:]) if isinstance(output, tuple) else moved

    optimiser, original, hits = torch.optim.Adam([delta], lr=rate), None, 0
    hf.requires_grad_(False)
    for step in range(steps):
        optimiser.zero_grad()
        with module.register_forward_hook(add):
            log_p = hf(input_ids=ids, use_cache=False).logits.float().log_softmax(2)
        essence = log_p[-1, len(request.essence) - 1]
        original = essence.detach() if original is None else original
        reads = torch.tensor([len(prompt) - 1 for prompt in request.prompts])[:, None] + torch.arange(
            len(request.target)
        )
        nll = -log_p[torch.arange(len(reads))[:, None], reads, torch.tensor(request.target)].mean()
        loss = nll + 0.0625 * (essence.exp() * (essence - original)).sum() + 0.5 * delta.norm() / norm**2
        hits += bool((log_p[torch.arange(len(reads))[:, None], reads].argmax(2) == torch.tensor(request.target)).all())
        if loss < 0.05 or hits == stop_after or step == steps - 1:
            return delta.detach()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            delta *= min(1, clamp * norm / delta.norm())
    raise AssertionError


def rome(hf, projection, request, inverse_moment, clamp, key):
    """The change to the matrix. With key="prompt" it is the authors' code's, and with "mean" their paper's."""
    keys, values = request.at_subject(hf, projection)
    norm = values[0].norm() if key == "prompt" else values.norm(dim=1).mean()
    direction = (inverse_moment @ keys.mean(0).to(inverse_moment)).float()
    divisor = direction @ (keys[0] if key == "prompt" else keys.mean(0)).float()
    return torch.outer(shift(hf, projection, request, norm, clamp), direction) / divisor


def _fitted(hf, projection, request, second_moment, held):
    """The request without a prompt at position 0, the norm of its value, and the row vector of its change."""
    request = copy.copy(request)
    request.prompts, request.lasts = zip(
        *[(prompt, last) for prompt, last in zip(request.prompts, request.lasts, strict=True) if last], strict=True
    )
    keys, values = request.at_subject(hf, projection)
    for text in held:
        other = seen(hf, projection, [text])[0][0, -1].double()
        second_moment = second_moment + torch.outer(other, other)
    key = keys.mean(0).double()
    direction = torch.linalg.inv(second_moment) @ key
    return request, values.norm(dim=1).mean(), (direction / (direction @ key)).float()


def fitted_rome(hf, projection, request, second_moment, clamp, held=(), **descent):
    """The change to the matrix with key="fitted". The key at the last token of each `held` text is counted in C."""
    request, norm, reader = _fitted(hf, projection, request, second_moment, held)
    return torch.outer(shift(hf, projection, request, norm, clamp, reader=reader, **descent), reader)


def specific_rome(hf, projection, request, second_moment, clamp, held, topics, mentions, steps=20):
    """The change with key="specific", as the manual describes it, and its number of steps.

    `topics` and `mentions` are pairs of tokens and the position of the subject's last.
    """
    request, norm, reader = _fitted(hf, projection, request, second_moment, held)
    target, prompts = request.target, list(zip(request.prompts, request.lasts, strict=True))[::3]
    prompts = [text for at in range(1, len(prompts), 2) for text in (prompts[0], *prompts[at : at + 2])] or prompts
    sides = [*topics, (request.essence, request.essence_last)]
    hf.requires_grad_(False)

    def read(text, delta):
        """The log-probability of the target, and those of the next token."""
        ids, last = text
        is_later = (torch.arange(len(ids) + len(target)) >= last)[:, None]
        with projection.register_forward_hook(lambda _, keys, out: out + is_later * keys[0] @ reader[:, None] * delta):
            log_p = hf(torch.tensor([ids + target])).logits[0, len(ids) - 1 :].log_softmax(1)
        return sum(log_p[at, token] for at, token in enumerate(target)), log_p[0]

    zero = torch.zeros(hf.config.hidden_size)
    rivals = read(prompts[0], zero)[1].exp()
    rivals[target[0]] = 0
    delta, heading, good = zero, zero, 0
    for step in range(steps - 1):
        delta = delta.detach().requires_grad_()
        prompt, side, mention = (texts[step % len(texts)] for texts in (prompts, sides, mentions))
        p = read(prompt, delta)[0].exp()
        gaps = [3 - torch.logit(p)]
        loss = torch.log1p(gaps[0].exp()) + 0.5 * delta.norm() / norm**2
        (now, following), (then, followed) = read(side, delta), read(side, zero)
        if side in topics:
            gaps.append(min(then + 8, -2) - now)
            loss += 0.4 * torch.log1p(gaps[1].exp())
        else:
            loss += 0.0625 * len(sides) * (following.exp() * (following - followed)).sum()
        (now, following), (then, followed) = read(mention, delta), read(mention, zero)
        leak = abs(now - then - (rivals / rivals.sum()) @ (following - followed))
        drift = (leak - 0.5 if leak > 1 else leak**2 / 2) + (followed.exp() * (followed - following)).sum()
        loss += 0.5 * p.item() * drift
        good += all(gap < 1 for gap in (*gaps, leak))
        if good == 3:
            return torch.outer(delta.detach(), reader), step
        loss.backward()
        heading = 0.6 * heading - delta.grad / delta.grad.norm()
        delta = delta.detach() + 0.5 * 0.85**step * clamp * norm * heading / heading.norm()
        delta *= min(1, clamp * norm / delta.norm())
    return torch.outer(delta, reader), steps - 1


def memit(hf, block, projections, requests, moments, weight, clamp):
    """Changes the weights, lowest layer first. `block` is the last edited one."""

    def states():
        return torch.stack([request.at_subject(hf, block)[1].mean(0) for request in requests])

    targets = states()
    targets += torch.stack([shift(hf, block, *aim, clamp) for aim in zip(requests, targets.norm(dim=1), strict=True)])
    for done, (projection, second_moment) in enumerate(zip(projections, moments, strict=True)):
        keys = torch.stack([request.at_subject(hf, projection)[0].mean(0) for request in requests]).double().T
        residuals = ((targets - states()) / (len(projections) - done)).double().T
        matrix(projection).add_(residuals @ keys.T @ torch.linalg.inv(weight * second_moment + keys @ keys.T))


def fine_tune(hf, projection, request, rate, bound, steps=25):
    """Changes the weights."""
    hf.requires_grad_(False)
    weight, original = projection.weight.requires_grad_(), projection.weight.detach().clone()
    optimiser = torch.optim.Adam([weight], lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        logits = hf(input_ids=_batch(hf, [request.prompts[0] + request.target[:-1]]), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0, -len(request.target) :], torch.tensor(request.target))
        if loss < 0.01:
            break
        loss.backward()
        optimiser.step()
        weight.data.clamp_(original - bound, original + bound)
