"""How far each lower precision moves the AIE of a trained model, on the same facts and the same noise.

python benchmarks/precision.py [MODEL] [-n 12]
"""

import argparse

import trace_remote as tr

PRECISIONS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantize": "int8", "dtype": "float32"},
    "nf4": {"quantize": "nf4", "dtype": "float32"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-n", type=int, default=12)
    args = parser.parse_args()
    exact = tr.load(args.model, dtype="float32")
    facts = tr.known(exact, tr.read_facts("builtin"), args.n)

    def profile(model):
        aie = tr.analysis.aie(tr.restore(model, facts, positions="subject_last", window=10))
        peaks = tr.analysis.gini(aie).peak_layer.values[0].astype(int)
        return 100 * aie.sel(role="subject_last").isel(model=0), ", ".join(map(str, peaks))

    truth, peaks = profile(exact)
    margin = float((truth.high - truth.low).mean() / 2)
    print(
        f"{args.model}, {len(facts)} facts, last subject token. In float32 the AIE reaches {float(truth.aie.max()):.1f}"
    )
    print(f"points, its 95% interval is {margin:.1f} either way on average, and the peaks are at {peaks}.\n")
    print("| Precision | Mean shift (points) | Largest shift | Peak layers | Facts still known |\n" + "|---" * 5 + "|")
    for name, options in PRECISIONS.items():
        model = tr.load(args.model, **options)
        found, peaks = profile(model)
        shift, known = abs(found.aie - truth.aie), len(tr.known(model, facts, None))
        print(f"| {name} | {float(shift.mean()):.2f} | {float(shift.max()):.2f} | {peaks} | {known} |", flush=True)


if __name__ == "__main__":
    main()
