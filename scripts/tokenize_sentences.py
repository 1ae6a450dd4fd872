"""Write examples/sentences.json: sentences as MiniLM's inputs. Needs `tokenizers<1`."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

SENTENCES = [
    "The ferry leaves at seven, so we should be at the harbour by half past six.",
    "A float with eight exponent bits has the range of float32 and far less precision.",
    "She planted tomatoes along the south wall, where the bricks stay warm all night.",
    "Interest rates were left unchanged for the third meeting in a row this year.",
    "How do I reset my password if I no longer have access to my old phone?",
    "The orchestra tuned quietly while the last of the audience found their seats.",
    "Heavy snow closed the mountain pass, and traffic was sent through the valley.",
    "Simmer the onions in butter until they are soft, then add the rice and stock.",
]


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    encodings = [tokenizer.encode(sentence) for sentence in SENTENCES]
    longest = max(
        sum(encoding.attention_mask) for encoding in encodings
    )  # They come padded to 128.
    sample = {
        "sentences": SENTENCES,
        "input_ids": [list(encoding.ids)[:longest] for encoding in encodings],
        "attention_mask": [list(encoding.attention_mask)[:longest] for encoding in encodings],
        "token_type_ids": [list(encoding.type_ids)[:longest] for encoding in encodings],
    }
    fields = (
        f'  "{name}": [\n' + ",\n".join(f"    {json.dumps(row)}" for row in rows) + "\n  ]"
        for name, rows in sample.items()
    )
    path = Path(__file__).parent.parent / "examples" / "sentences.json"
    path.write_text("{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    main()
