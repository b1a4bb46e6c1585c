"""Which heads find an indirect object? Follow paths back from the logits.    python recipes/circuit.py [MODEL] [N]"""

import random
import sys

import trace_remote as tr

NAMES = ["Alice", "Ben", "Carl", "Dana", "Emma", "Frank", "Grace", "Henry", "Jack", "Kate", "Laura", "Mark", "Nancy"]
NAMES += ["Oliver", "Peter", "Rose", "Sam", "Tom"]
TEMPLATES = [
    "When {0} and {1} went to the market, {2} handed a basket to",
    "After {0} and {1} left the office, {2} gave the keys to",
    "While {0} and {1} were waiting at the station, {2} passed a ticket to",
]


def indirect_object_pair(number):
    """The clean prompt names one person twice. The corrupted one names three other people, so it favours neither.

    Every second pair is the one before it with the roles exchanged, which cancels the model's liking for some names.
    """
    draw, is_exchanged = divmod(number, 2)
    *people, first, second, third = random.Random(draw).sample(NAMES, 5)
    receiver, giver = reversed(people) if is_exchanged else people
    names = (receiver, giver, giver) if draw % 2 else (giver, receiver, giver)
    template = TEMPLATES[draw % len(TEMPLATES)]
    clean = template.format(*names)
    labels = {"receiver": receiver, "giver": clean[: clean.index(giver) + len(giver)], "giver again": f", {giver}"}
    return tr.Pair(clean, template.format(first, second, third), receiver, giver, labels=labels)


def strongest(paths, count):
    """Print the heads that matter most, and give those that help most."""
    ranked = tr.analysis.strongest_sites(paths, top=8)
    print(ranked[["site", "effect", "low", "high"]].round(2).to_string(index=False))
    return ranked.nlargest(count, "effect").site.tolist()


if __name__ == "__main__":
    model = tr.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
    pairs = [indirect_object_pair(number) for number in range(int(sys.argv[2]) if len(sys.argv) > 2 else 60)]

    print("Heads with a direct path to the logits")
    movers = strongest(tr.patch_paths(model, pairs, store="store"), 3)

    print(f"\nHeads that feed the queries of {', '.join(movers)}, at the last token")
    inhibitors = strongest(tr.patch_paths(model, pairs, to=movers, part="query", positions="last", store="store"), 4)

    print(f"\nHeads that feed the values of {', '.join(inhibitors)}, where the giver is named again")
    strongest(tr.patch_paths(model, pairs, to=inhibitors, part="value", positions="giver again", store="store"), 4)

    print("\nReport:", tr.report.write(tr.open_store("store").only(pairs), "store/circuit-report"))
