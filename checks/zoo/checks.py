"""Check one configuration. Every reference comes from stock transformers or PEFT, on one sequence at a time."""

import json
import re
import traceback
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file

import isograd
from checks.zoo.families import UNLOADED_TENSOR, auto_class, publish

TOLERANCE = 1e-4  # relative L2, in float32
_RATE = 64.0  # large, so that the rounding of the weights does not hide the gradient in their change
_UNSCORED = 7
_NEW_TOKENS = 14
_TOWER = re.compile("vision|visual|audio|projector")


@dataclass
class Findings:
    """Holds what the checks found for one configuration.

    errors: each check's distance from its reference. lacks: why each missing ability is missing.
    faults: what went wrong in each check that failed. fast: the model takes the fast path.
    """

    name: str
    errors: dict = field(default_factory=dict)
    lacks: dict = field(default_factory=dict)
    has_experts: bool = False
    fast: bool = False
    faults: dict = field(default_factory=dict)


def examine(name, folder):
    """Run every check of a configuration, in an empty folder."""
    findings = Findings(name)
    try:
        subject = _Subject(name, folder, findings)
    except Exception as error:
        findings.faults["stock"] = _described(error)
        return findings
    for check in (subject.sampling, subject.gradient, subject.export, subject.lora):
        try:
            check()
        except Exception as error:
            findings.faults[check.__name__] = _described(error)
    return findings


def _described(error):
    traceback.print_exc()
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def sequences():
    """Return uneven sequences: a shared prefix with two forks, one that shares nothing, and a prefix of another."""
    random = np.random.default_rng(0)
    opening = random.integers(3, 100, 18).tolist()
    shared_and_own = [(18, 40), (18, 1), (18, 5), (9, 14), (0, 20)]
    rows = [opening[:shared] + random.integers(3, 100, own).tolist() for shared, own in shared_and_own]
    return [*rows, rows[0][:30]]


def logprobs(model, ids, start):
    """Return the log-probabilities of the tokens from `start` on."""
    ids = torch.tensor([ids])
    logits = model(input_ids=ids, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[0, start:, None])[:, 0]


def stock_gradient(model):
    """Return each trainable weight's gradient of the mean loss over all scored tokens."""
    tokens = sum(len(ids) - _UNSCORED for ids in sequences())
    for ids in sequences():
        (-logprobs(model, ids, _UNSCORED).sum() / tokens).backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in trained.items()}


def distance(ours, theirs):
    """Return the relative L2 distance between two dicts of tensors, over all the names in `theirs`."""
    ours, theirs = (torch.cat([x[name].detach().flatten() for name in theirs]) for x in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def take_a_step(model, output, **options):
    """Take one step of plain SGD on `sequences()`, in several micro-batches."""
    data = [{"input_ids": ids, "labels": [-100] * _UNSCORED + ids[_UNSCORED:]} for ids in sequences()]
    options |= {"optimizer": "sgd", "lr": _RATE, "max_grad_norm": 0, "micro_batch_tokens": 72}
    return isograd.sft(model=model, data=data, output=output, steps=1, batch_size=len(data), **options)


def load(name, folder):
    """Load a configuration's stock model from a folder."""
    return auto_class(name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def load_adapter(base, folder):
    """Load an adapter with stock PEFT, and check that the stored tensors and its trainable weights match one to one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    places = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(places) == len(load_file(folder / "adapter_model.safetensors")), "PEFT skips a part of the adapter"
    return model


def adapter_error(model):
    """Return how far an adapter from `take_a_step` is from the stock step. B starts at zero, so only B moves."""
    update = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            update[name] = -weight.detach() / _RATE if "lora_B" in name else torch.zeros_like(weight)
        if "lora_B" in name:
            weight.data.zero_()
    return distance(update, stock_gradient(model))


def assert_lossless(source, export):
    """Check that an export has its source's class, tensors and files, and the same bits in all that does not train."""
    classes = [json.loads((folder / "config.json").read_text())["architectures"] for folder in (source, export)]
    assert classes[0] == classes[1], f"the class became {classes[1]}"
    lost = {file.name for file in source.iterdir()} - {file.name for file in export.iterdir()}
    assert not lost, f"files are lost: {sorted(lost)}"
    before, after = (load_file(folder / "model.safetensors") for folder in (source, export))
    assert before.keys() == after.keys(), f"tensors are lost or new: {sorted(before.keys() ^ after.keys())[:3]}"
    for name, tensor in before.items():
        if name == UNLOADED_TENSOR or _TOWER.search(name):
            assert torch.equal(after[name], tensor), f"{name} has changed"


class _Subject:
    """Publishes a tiny checkpoint of one configuration, and has one method for each check of it."""

    def __init__(self, name, folder, findings):
        self.name, self.folder, self.findings = name, folder, findings
        self.source = publish(name, folder / "source")
        self.stock = load(name, self.source)
        self.stock_gradient = stock_gradient(self.stock)

    def _record(self, check, error):
        self.findings.errors[check] = error
        assert error <= TOLERANCE, f"{check} is off by {error:.0e}"

    def sampling(self):
        model = isograd.LanguageModel(load(self.name, self.source))
        self.findings.fast, self.findings.lacks = model.abilities.fast_path, dict(model.abilities.lacks)
        prompts = [sequences()[0][:21], sequences()[4][:5]]
        greedy = isograd.Sampling(max_new_tokens=_NEW_TOKENS, temperature=0, stop_tokens=(2,))
        samples = isograd.Sampler(model).sample([*prompts, prompts[0]], range(3), greedy)
        assert samples[2].tokens == samples[0].tokens, "one prompt has two greedy samples"
        ours, theirs = {}, {}
        for index, prompt in enumerate(prompts):
            ids = torch.tensor([prompt])
            options = {"do_sample": False, "max_new_tokens": _NEW_TOKENS, "eos_token_id": 2, "use_cache": False}
            generated = self.stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
            assert prompt + samples[index].tokens == generated, "a greedy sample is not that of generate"
            ours[index] = torch.tensor(samples[index].logprobs).exp()
            theirs[index] = logprobs(self.stock, generated, len(prompt)).exp()
        self._record("sampling", distance(ours, theirs))

    def gradient(self):
        take_a_step(self.source, self.folder / "full")
        after = dict(load(self.name, self.folder / "full/model").named_parameters())
        update = {name: (weight - after[name]) / _RATE for name, weight in self.stock.named_parameters()}
        self._record("gradient", distance(update, self.stock_gradient))

    def export(self):
        assert_lossless(self.source, self.folder / "full/model")

    def lora(self):
        take_a_step(self.source, self.folder / "lora", lora_rank=2, lora_alpha=2, merge_lora=True)
        assert_lossless(self.source, self.folder / "lora/merged")
        model = load_adapter(load(self.name, self.source), self.folder / "lora/model")
        weights = dict(model.named_parameters())
        assert not any("lora_" in name and _TOWER.search(name) for name in weights), "a tower is adapted"
        experts = [name for name, weight in weights.items() if weight.ndim == 3 and "expert" in name]
        self.findings.has_experts = bool(experts)
        for name in experts:  # PEFT nests one wrapper for each adapted weight of a module
            siblings = [other for other in experts if other.rpartition(".")[0] == name.rpartition(".")[0]]
            assert name.count(".base_layer") == len(siblings), f"{name} stays frozen"
        merged = load(self.name, self.folder / "lora/merged")
        with torch.no_grad():
            folded, wrapped = ({"": logprobs(x, sequences()[3], 1)} for x in (merged, model))
        self._record("merge", distance(folded, wrapped))
        self._record("lora", adapter_error(model))
