"""Llamas whose weights are set so that they look facts up in a chosen MLP, or in a chosen layer's attention."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import trace_remote as tr

SUBJECTS = ["Ana", "Bob", "Cem", "Dov", "Eva", "Fay", "Gus", "Hal", "Ida", "Jon", "Kim", "Lev"]
OBJECTS = [
    "violin",
    "tiger",
    "bread",
    "glacier",
    "hammer",
    "tulip",
    "poetry",
    "engine",
    "salt",
    "judge",
    "moon",
    "silk",
]
WORDS = ["<s>", *SUBJECTS, *OBJECTS, "likes", "owns", "the"]
FACTS = [
    tr.Fact(f"{{}} {verb} the", subject, answer, verb)
    for subject, answer, verb in zip(SUBJECTS, OBJECTS, ["likes", "owns"] * 6, strict=True)
]
NOISE = tr.Noise(std=2.0, samples=6)
NAME, CODE, ANSWER, PLAIN, COPY = slice(0, 12), slice(12, 24), slice(24, 36), 36, slice(40, 52)


def _write_from_the_name(attention, place, scale):
    # Plain words attend to plain words, and a name to itself, in the dimensions that rotate least.
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight[31, PLAIN] = projection.weight[30, NAME] = 2
    attention.v_proj.weight[:12, NAME] = torch.eye(12)
    attention.o_proj.weight[place, :12] = scale * torch.eye(12)


def build(module, layers=8, recalling=1, copying=False):
    """The subject's name becomes its object's code in one layer; late attention carries that to the last token.

    With `copying`, the first attention writes a large copy of the name, and the MLP reads only that copy.
    """
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 12, "num_attention_heads": 1, "num_hidden_layers": layers}
    hf = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(WORDS), rope_theta=1e9, **sizes)).eval()
    hf.requires_grad_(False)
    for weight in hf.parameters():
        weight.normal_(std=0.001) if weight.ndim == 2 else weight.fill_(1)
    eye, embedding, early, late = (
        torch.eye(12),
        hf.model.embed_tokens.weight,
        hf.model.layers[recalling],
        hf.model.layers[-2],
    )
    embedding[1:13, NAME] = eye
    embedding[0, PLAIN] = embedding[13:, PLAIN] = 1
    if copying:
        embedding[13:, NAME] = hf.model.layers[0].self_attn.v_proj.weight[:] = 0  # the copy would magnify their noise
        _write_from_the_name(hf.model.layers[0].self_attn, COPY, 8)
    if module == "mlp":
        read = COPY if copying else NAME
        early.mlp.gate_proj.weight[:, read] = early.mlp.up_proj.weight[:, read] = eye
        early.mlp.down_proj.weight[CODE] = eye if copying else eye / 4
    else:
        _write_from_the_name(early.self_attn, CODE, 2)
    late.self_attn.v_proj.weight[:12, CODE] = late.self_attn.o_proj.weight[ANSWER, :12] = eye
    hf.lm_head.weight[13:25, ANSWER] = hf.lm_head.weight[13:25, CODE] = eye
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
