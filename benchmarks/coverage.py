"""How often the 95% intervals hold the truth, on made-up populations of facts or on a store's own.

python benchmarks/coverage.py [--store FOLDER] [--trials 4000]

Each trial draws facts from a population with replacement. The truth is the value of the whole population.
"""

import argparse
from functools import partial

import numpy as np
import xarray as xr

import trace_remote as tr
from trace_remote.analysis import margins
from trace_remote.analysis.intervals import each_model

COUNTS = (10, 20, 50, 100)
SIZE = 50_000


def mean(facts, **options):
    return margins.mean(facts[0], **options)


def drop_rate(facts):
    plain, severed = facts
    return margins.ratio(100 * (plain - severed), plain)


def overall_score(facts):
    return margins.harmonic_mean(*facts)


def _as_effects(facts):
    """From the attention's and the MLP's effects of each model in turn."""
    values = facts.reshape(len(facts) // 2, 2, 1, *facts.shape[1:])
    effects = xr.DataArray(values, dims=("model", "module", "experiment", "trial", "prompt"))
    labels = {dim: range(effects.sizes[dim]) for dim in ("model", "experiment", "prompt")}
    return effects.assign_coords(**labels, module=["attn", "mlp"])


def share(facts):
    found = tr.analysis.recall_shares(_as_effects(facts))
    return [found[name].values.ravel() for name in ("attn_share", "low", "high")]


def difference(facts, shared=1.0):
    """Each model keeps half of the facts that are drawn, and has the share `shared` of those in common."""
    count = facts.shape[-1] // 2
    start = round(count * (1 - shared))
    kept = np.full_like(facts, np.nan)
    kept[:2, :, :count], kept[2:, :, start : start + count] = facts[:2, :, :count], facts[2:, :, start : start + count]
    found = tr.analysis.share_differences(_as_effects(kept))
    return [found[name].values.ravel() for name in ("difference", "low", "high")]


class Case:
    """A kind of interval, and a population by (variable, fact)."""

    def __init__(self, estimate, *population):
        self.estimate, self.population = estimate, np.array(population, dtype=float)
        self.draws = 2 if getattr(estimate, "func", None) is difference else 1
        whole = np.tile(self.population, self.draws)[:, None]
        self.truth = estimate(whole)[0].item()

    def trials(self, count, trials):
        """The share of intervals that hold the truth, and their widths."""
        drawn = np.random.default_rng(count).integers(self.population.shape[1], size=(trials, count * self.draws))
        _, low, high = self.estimate(self.population[:, drawn])
        return np.mean((low <= self.truth) & (self.truth <= high)), high - low


def made_up():
    """The cases by name. Effects are in points."""
    random = np.random.default_rng(0)

    def noise(scale=1.0):
        return random.normal(0, scale, SIZE)

    def skewed():
        return 100 * random.beta(0.28, 1.87, SIZE)  # a mean of 13 and a deviation of 19, as at gpt2-large's peak

    def rare(chance):
        return noise(0.3) + (random.random(SIZE) < chance) * random.exponential(20, SIZE)

    def score(prompts, average):
        return 100 / prompts * random.binomial(prompts, random.beta(2 * average, 2 * (1 - average), SIZE))

    total, other = skewed(), skewed()
    scored = partial(mean, bounds=(0, 100), is_score=True)
    fluency = np.where(random.random(SIZE) < 0.05, 300, 620) + noise(20)
    attention, mlp = total * (0.25 + noise(0.3)), total * random.beta(3, 2, SIZE)
    alike = attention * 1.2 + total * noise(0.1), mlp + total * noise(0.1)
    unlike = other * random.beta(3, 2, SIZE), other * (0.1 + noise(0.2))
    cases = {
        "Effect: normal": Case(mean, 5 + noise(5)),
        "Effect: mean 13, deviation 19": Case(mean, total),
        "Effect: log-normal": Case(mean, np.exp(noise())),
        "Effect: either sign, long tails": Case(mean, total * (0.1 + noise(0.3))),
        "Effect: none, long tails": Case(mean, total * noise(0.1)),
        "Effect: in 1 fact of 4": Case(mean, rare(0.25)),
        "Effect: in 1 fact of 10": Case(mean, rare(0.1)),
        "Effect: in 1 fact of 50": Case(mean, rare(0.02)),
        "Edge: a change of -20%": Case(partial(mean, bounds=(-100, np.inf)), 100 * np.expm1(noise(0.7) - 0.5)),
        "Edge: a change of -87%": Case(partial(mean, bounds=(-100, np.inf)), total - 100),
        "Objects rate": Case(scored, score(50, 0.15)),
        "Consistency": Case(scored, score(3, 0.6)),
        **{f"ES of {rate}": Case(scored, score(1, rate / 100)) for rate in (50, 75, 90, 97, 99)},
        "NS of 80": Case(scored, score(10, 0.8)),
        "EM": Case(partial(mean, bounds=(-100, 100), is_score=True), 0.99 * score(1, 0.95) - total / 20),
        "GE": Case(partial(mean, bounds=(0, np.inf), is_score=True), fluency),
        "S of a good editor": Case(overall_score, score(1, 0.98), score(2, 0.9), score(10, 0.75)),
        "S with no edit": Case(overall_score, first := score(1, 0.1), (first + score(2, 0.1)) / 2, score(10, 0.85)),
        "Drop rate of 60": Case(drop_rate, total, total - mlp),
        "Drop rate of 25": Case(drop_rate, total, total - attention),
        "Drop rate, unrelated effects": Case(drop_rate, total, other / 2),
        "Share of 30": Case(share, attention, mlp),
        "Share of 50, unrelated effects": Case(share, total, other),
        "Share of 0": Case(share, total * (noise(0.1) - 0.02), mlp),
    }
    for name, second in (("small", alike), ("large", unlike)):
        for facts, shared in (("the same", 1), ("some shared", 0.3), ("other", 0)):
            estimate = partial(difference, shared=shared)
            cases[f"Difference: {name}, {facts} facts"] = Case(estimate, attention, mlp, *second)
    faint = total * (noise(0.1) - 0.01)
    cases["Difference: both near 0, the same facts"] = Case(partial(difference), faint, mlp, faint + total / 50, mlp)
    return cases


def _cells(values):
    """The facts' values in each cell that they all have, unless all are 0."""
    rows = values.transpose(..., "prompt").values.reshape(-1, values.sizes["prompt"])
    return [row for row in rows if np.isfinite(row).all() and row.any()]


def stored(store):
    """Lists of cases by name, with a case for each cell of a model's results."""
    cases, effect = {}, partial(mean, bounds=(-1, 1))
    for results in each_model(store["restoration"]):
        cells = _cells(tr.analysis.role_effects(results))
        cases[f"{results.model.item()}: AIE"] = [Case(effect, cell) for cell in cells]
    for results in each_model(store["severing"]):
        name, measure = results.model.item(), tr.analysis.measure_of(results)
        severed, plain = xr.broadcast(measure.effect(results, "severed"), measure.effect(results, "unsevered"))
        cases[f"{name}: severed AIE"] = [Case(effect, cell) for cell in _cells(severed)]
        pairs = zip(_cells(plain.where(severed.any("prompt"))), _cells(severed), strict=False)
        cases[f"{name}: drop rate"] = [Case(drop_rate, *pair) for pair in pairs if pair[0].mean() > 0.01]
    effects = tr.analysis.early_effects({name: store[name] for name in ("restoration", "severing")})
    by_model = {}
    for name in effects.model.values:
        own = [each.dropna("prompt").transpose("module", "prompt") for each in effects.sel(model=name)]
        by_model[name] = [each.values for each in own if each.size]
        cases[f"{name}: share"] = [Case(share, *each) for each in by_model[name]]
    cases["Differences of shares"] = [
        Case(partial(difference, shared=shared), *both.values.reshape(4, -1))
        for second in range(1, effects.sizes["model"])
        for each in effects.isel(model=[second - 1, second]).transpose("experiment", "model", "module", "prompt")
        if (both := each.dropna("prompt")).sizes["prompt"] >= 20
        for shared in (0, 1)
    ]
    defined = {name: [case for case in found if np.isfinite(case.truth)] for name, found in cases.items()}
    return {name: found for name, found in defined.items() if found}


def _print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", help="a store with a restoration and a severing, whose facts are the populations")
    parser.add_argument("--trials", type=int, default=4000)
    args = parser.parse_args()
    if args.store:
        print("Coverage in percent: the mean over the cells, the worst cell's, and how many cells reach 90.\n")
    else:
        print("Coverage in percent, and in brackets the median width.\n")
    _print_row("Population", *(f"{count} facts" for count in COUNTS))
    _print_row(*["---"] * (1 + len(COUNTS)))
    if args.store:
        for name, cases in stored(tr.open_store(args.store)).items():
            found = [100 * np.array([case.trials(count, args.trials)[0] for case in cases]) for count in COUNTS]
            _print_row(name, *(f"{of.mean():.0f}, {of.min():.0f}, {(of >= 90).sum()} of {len(of)}" for of in found))
    else:
        for name, case in made_up().items():
            found = [case.trials(count, args.trials) for count in COUNTS]
            _print_row(name, *(f"{100 * covered:.1f} ({np.median(widths):.3g})" for covered, widths in found))


if __name__ == "__main__":
    main()
