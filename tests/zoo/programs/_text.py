"""Sentences and a tokenizer for the programs that would otherwise download them."""

import itertools

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ANIMALS = ["cat", "dog", "owl", "fox"]
DEEDS = ["sleeps", "hunts all night", "eats", "runs far away", "hides", "waits all day"]
FACTS = list(itertools.product(ANIMALS, DEEDS))


def make_tokenizer():
    words = ["[PAD]", "[UNK]", "[EOS]", "the", "a", *ANIMALS, *" ".join(DEEDS).split()]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        eos_token="[EOS]",
        model_max_length=16,
    )
