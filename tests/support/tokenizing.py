"""Loads a tokenizer as a router does that was given no flags."""

from kvrelay_router.tokenizer.tokenizer import ChatOptions, Tokenizer


def load_tokenizer(folder, chat=None, media=None):
    return Tokenizer.load(folder, folder, chat or ChatOptions(), media, trust_remote_code=False)
