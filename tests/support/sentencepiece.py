"""A tokenizer in the manner of SentencePiece."""

import json
import string

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors


def save_sentencepiece_tokenizer(folder):
    """As Llama 2's: "▁" for a space, byte tokens for rare characters, BOS, no chat template."""
    specials = ["<unk>", "<s>", "</s>"]
    merges = [("▁", letter) for letter in string.ascii_lowercase] + [("▁", "▁"), ("▁t", "he")]
    merges.insert(0, ("h", "e"))
    pieces = [
        *specials,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *("▁é.,'" + string.ascii_letters),
        *(left + right for left, right in merges),
    ]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    built.add_special_tokens(specials)
    built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    built.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    built.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
