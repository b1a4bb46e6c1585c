"""How often the 95% intervals hold the truth, on made-up populations of facts or on a store's own.

python benchmarks/coverage.py [--store FOLDER] [--trials 4000]

Each trial draws facts from a population with replacement. The truth is the value of the whole population.
"""

import argparse
import itertools
from collections import defaultdict
from functools import partial

import numpy as np
import xarray as xr

import trace_remote as tr
from trace_remote.analysis import margins
from trace_remote.analysis.controls import PARTS, fact_controls
from trace_remote.analysis.intervals import each_model

COUNTS = (10, 20, 50, 100)
SIZE = 50_000


def mean(facts, **options):
    return margins.mean(facts[0], **options)


def ratio(facts):
    return margins.ratio(*facts)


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


def _two_models(facts, shared):
    """Each keeps half of the facts that are drawn, and has the share `shared` of those in common with the other."""
    count = facts.shape[-1] // 2
    start = round(count * (1 - shared))
    kept = np.full_like(facts, np.nan)
    kept[:2, :, :count], kept[2:, :, start : start + count] = facts[:2, :, :count], facts[2:, :, start : start + count]
    return kept[..., : start + count]


def share_difference(facts, shared):
    found = tr.analysis.share_differences(_as_effects(_two_models(facts, shared)))
    return [found[name].values.ravel() for name in ("difference", "low", "high")]


def ratio_difference(facts, shared):
    kept = _two_models(facts, shared)
    return margins.ratio_difference(kept[:2], kept[2:])


class Case:
    """A kind of interval, and a population by (variable, fact)."""

    def __init__(self, estimate, *population):
        self.estimate, self.population = estimate, np.array(population, dtype=float)
        self.draws = 2 if len(population) == 4 else 1  # for two models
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
            estimate = partial(share_difference, shared=shared)
            cases[f"Difference: {name}, {facts} facts"] = Case(estimate, attention, mlp, *second)
    faint = total * (noise(0.1) - 0.01)
    paired = partial(share_difference, shared=1)
    cases["Difference: both near 0, the same facts"] = Case(paired, faint, mlp, faint + total / 50, mlp)
    return cases


def _cells(estimate, *variables):
    """A case for each cell that 20 facts or more have. One that is 0 for all facts would be too easy."""
    aligned = xr.broadcast(*xr.align(*(variable.reset_coords(drop=True) for variable in variables)))
    values = np.stack([variable.transpose(..., "prompt").values for variable in aligned], -2)
    cells = (cell[:, np.isfinite(cell).all(0)] for cell in values.reshape(-1, *values.shape[-2:]))
    cases = (Case(estimate, *cell) for cell in cells if cell.shape[1] >= 20 and cell.any(1).all())
    return [case for case in cases if np.isfinite(case.truth)]


def stored(store):
    """Lists of cases by model and kind of interval."""
    cases, parts = {}, {}
    for results in each_model(store["controls"]):
        name, facts = results.model.item(), fact_controls(results)
        cases[f"{name}: controls"] = _cells(mean, facts.effect)
        cases[f"{name}: single layers"] = _cells(mean, facts.single)
        cases[f"{name}: share of the total"] = _cells(ratio, facts.effect, facts.total)
        parts[name] = xr.concat([facts.effect.sel(part, drop=True) for part in PARTS.values()], "part"), facts.total
    for results in each_model(store["restoration"]):
        cases[f"{results.model.item()}: AIE"] = _cells(mean, tr.analysis.role_effects(results))
    for results in each_model(store["severing"]):
        name, measure = results.model.item(), tr.analysis.measure_of(results)
        severed, plain = measure.effect(results, "severed"), measure.effect(results, "unsevered")
        cases[f"{name}: severed AIE"] = _cells(mean, severed)
        cases[f"{name}: drop rate"] = _cells(drop_rate, plain.where(plain.mean("prompt") > 0.01), severed)
    early = tr.analysis.early_effects({name: store[name] for name in ("restoration", "severing")})
    modules = {name: list(early.sel(model=name).transpose("module", ...)) for name in early.model.values}
    cases |= {f"{name}: attention's share": _cells(share, *both) for name, both in modules.items()}
    for kind, estimate, sides in (("attention's share", share_difference, modules), ("parts", ratio_difference, parts)):
        for facts, shared in (("the same", 1), ("other", 0)):
            pairs = itertools.pairwise(sides.values())
            found = [_cells(partial(estimate, shared=shared), *first, *second) for first, second in pairs]
            cases[f"Differences in {kind}, {facts} facts"] = list(itertools.chain(*found))
    return {name: found for name, found in sorted(cases.items()) if found}


def _pooled(cases):
    """The cases of all the models by kind, and the mean effects by how much of their variance one fact holds."""
    rows = defaultdict(list)
    for case in cases:
        rows[f"All: {getattr(case.estimate, 'func', case.estimate).__name__}"].append(case)
        if case.estimate is mean:
            squares = (case.population[0] - case.truth) ** 2
            held = squares.max() / squares.sum()
            part = "under a quarter" if held < 0.25 else "a quarter to half" if held < 0.5 else "half or more"
            rows[f"All: mean, one fact holds {part}"].append(case)
    return dict(sorted(rows.items()))


def _print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", help="a study's store, whose facts are the populations")
    parser.add_argument("--trials", type=int, default=4000)
    args = parser.parse_args()
    if args.store:
        print("Coverage in percent: the mean over the cells, the worst cell's, and how many cells reach 90.\n")
    else:
        print("Coverage in percent, and in brackets the median width.\n")
    _print_row("Population", *(f"{count} facts" for count in COUNTS))
    _print_row(*["---"] * (1 + len(COUNTS)))
    if args.store:
        rows = stored(tr.open_store(args.store))
        covered = {
            case: [100 * case.trials(count, args.trials)[0] for count in COUNTS]
            for case in itertools.chain(*rows.values())
        }
        for name, cases in (rows | _pooled(covered)).items():
            found = np.transpose([covered[case] for case in cases])
            _print_row(name, *(f"{of.mean():.0f}, {of.min():.0f}, {(of >= 90).sum()} of {len(of)}" for of in found))
    else:
        for name, case in made_up().items():
            found = [case.trials(count, args.trials) for count in COUNTS]
            _print_row(name, *(f"{100 * covered:.1f} ({np.median(widths):.3g})" for covered, widths in found))


if __name__ == "__main__":
    main()
