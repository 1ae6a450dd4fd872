"""Trained modules, with each verdict confirmed in PyTorch."""

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from modules import distance  # noqa: E402

pytestmark = pytest.mark.slow
FLAN, SMOLLM2 = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN = ["a", "I saw a cat.", "Translate to German: the house is old.", "x = 1", "What is 2 + 2?"]


@pytest.fixture(scope="module")
def flan():
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    encoder = transformers.T5EncoderModel.from_pretrained(FLAN)
    return encoder, lambda text: tokenizer(text, return_tensors="pt")


@torch.no_grad()
def test_the_first_finding_is_the_first_layer_that_hooks_see_overflow(flan):
    (encoder, tokens), spoiled = flan, []

    def watch(name):
        return lambda _, given, result: spoiled.extend([name] * bool(result.isinf().any()))

    layers = {name: x for name, x in encoder.named_modules() if isinstance(x, torch.nn.Linear)}
    hooks = [layer.register_forward_hook(watch(name)) for name, layer in layers.items()]
    with torch.autocast("cpu", torch.float16):
        encoder(**tokens("hi"))
    for hook in hooks:
        hook.remove()
    first = nc.verify(encoder, tokens("hi"), "f16", autocast=True).findings[0]
    assert spoiled[0].endswith("DenseReluDense.wo") and first.node.startswith(f"{spoiled[0]} (")


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_flan_repaired_on_one_word_holds_on_other_text(flan, autocast):
    encoder, tokens = flan
    conversion = nc.convert(encoder, tokens("hi"), "f16", autocast=autocast)
    assert conversion.wide_product_work < 0.25
    assert autocast or conversion.model.shared.weight.dtype == torch.float16
    for sample in map(tokens, UNSEEN):
        assert distance(conversion.model(**sample)[0], encoder(**sample)[0]) < 0.01


def test_smollm2_repaired_for_f16_generates():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def chat(question):
        turns = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    conversion = nc.convert(original, chat("What is gravity?"), "f16")
    assert conversion.wide_product_work == 0 and conversion.model.dtype == torch.float16
    found, expected = (
        model.generate(**chat("What is the capital of France?"), max_new_tokens=8, do_sample=False)
        for model in (conversion.model, original)
    )
    assert torch.equal(found, expected) and "Paris" in tokenizer.decode(found[0])
