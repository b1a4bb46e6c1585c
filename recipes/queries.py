"""Questions to ask a store with xarray, after `make run` or the other recipes. No model is loaded."""

import trace_remote as tr

store = tr.open_store("store")
restoration = store["restoration"].isel(model=0).dropna("prompt", subset=["p_clean"]).compute()
effects = tr.analysis.effects(restoration)

print("One fact's mlp effect, by token and layer")
fact = effects.indirect.isel(prompt=0).sel(module="mlp").dropna("position", how="all")
print(fact.swap_dims(position="tokens").to_pandas().round(3))

print("\nThe facts that noise hurts most")
print(effects.total.to_dataframe().nlargest(5, "total")[["text", "object", "total"]])

print("\nThe best mlp window at the last subject token, by relation")
at_subject = tr.analysis.role_effects(restoration).sel(module="mlp", role="subject_last")
print(at_subject.groupby("relation").mean().idxmax("layer").to_pandas())

print("\nA subject's top tokens, with nothing blocked and with the early MLPs blocked")
knockout = store["knockout"].sel(model=restoration.model.item(), prompt=fact.prompt.item(), rank=slice(9))
print(
    knockout.subject.item(),
    knockout.top_tokens_clean.values,
    knockout.top_tokens.sel(module="mlp", layer=0).values,
    sep="\n",
)
