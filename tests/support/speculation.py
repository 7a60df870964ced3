"""Draft models for tiny targets, drafts of any length, and a view of a proposer's logits."""

import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from kvrelay.speculative.draft_lengths import DraftLengths
from kvrelay.speculative.draft_loop import DraftLoop
from kvrelay.speculative.ngram import NgramLookup


def save_blurred_copy(model, folder, noise=0.01):
    """A draft model that often agrees with `model`, and often does not."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    for file in Path(folder).glob("*.safetensors"):
        tensors = {name: x + noise * torch.randn_like(x) for name, x in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    return folder


def flags_of(algorithm, draft=None):
    return {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": draft and str(draft),
    }


def choosing_among(*lengths):
    """In place of `DraftLengths.choose`, which goes by the clock: one of these, at random."""
    generator = random.Random(0)

    def choose(self, records, limits, budget, rows):
        chosen = []
        for limit in limits:
            chosen.append(min(limit, budget - sum(chosen), generator.choice(lengths)))
        return chosen

    return choose


def draft_lengths(monkeypatch, *lengths):
    monkeypatch.setattr(DraftLengths, "choose", choosing_among(*lengths))


def script_ngrams(monkeypatch, wholes, length, wrong_every=None):
    """N-gram drafts of `length` come from whichever of `wholes` the sequence begins, with a wrong
    token at every so many positions."""

    def continuation(self, count):
        known = len(self._tokens)
        whole = next(each for each in wholes if each[:known] == self._tokens)
        following = enumerate(whole[known : known + count], known)
        return [token ^ bool(wrong_every and at % wrong_every == 0) for at, token in following]

    monkeypatch.setattr(NgramLookup, "continuation", continuation)
    draft_lengths(monkeypatch, length)


@dataclass
class SeenDraft:
    seed: int  # of its request
    position: int  # of the decode row
    context: int
    tokens: list[int]
    logits: Tensor  # that gave each of them, by the target's ids


def watch_drafts(monkeypatch):
    """Returns a list that gets every draft of the engines that are built from now on."""
    seen, passes = [], []
    build, run = DraftLoop.__init__, DraftLoop.run

    def watched(self, model, kernels, *others):
        def keep(logits):
            whole = torch.full((len(logits), model.vocab_size), -torch.inf)
            whole[:, slice(None) if model.token_ids is None else model.token_ids] = logits.float()
            passes.append(whole)

        def forward(batch):
            kernels.apply_in_place(keep, logits := model.forward(batch))
            return logits

        build(self, replace(model, forward=forward), kernels, *others)

    def run_watched(self, step, batch, drafting, tokens):
        passes.clear()
        run(self, step, batch, drafting, tokens)
        for at, draft in enumerate(drafting.drafts):
            drafted = batch.tokens[draft.row + 1 :][: draft.length].tolist()
            logits = torch.stack([each[at] for each in passes[: draft.length]])
            seed, position = step.draws[draft.draw].sampling.seed, int(drafting.positions[at])
            seen.append(SeenDraft(seed, position, draft.context, drafted, logits))

    monkeypatch.setattr(DraftLoop, "__init__", watched)
    monkeypatch.setattr(DraftLoop, "run", run_watched)
    return seen
