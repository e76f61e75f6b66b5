"""The decoding step on the simulated CUDA device."""

import formulas
import pytest
import tiny
import torch
from simulated_cuda import simulate

from isograd import Example, LanguageModel, Sampler, Sampling
from isograd.sampling.decode.block_attention import BlockAttention

PROMPTS = [list(range(3, 60))] * 3 + [[5], list(range(20, 37))]


@pytest.mark.parametrize("lora", [False, True])
def test_it_waits_for_no_host_casts_no_weight_and_has_few_shapes(lora, monkeypatch):
    stock = tiny.with_lora(tiny.model(), ["q_proj", "up_proj"]) if lora else tiny.model()
    stock = stock.bfloat16().float()

    def work(gpu):
        model, steps, shapes = LanguageModel(stock.cuda()), [], set()
        run_backbone = model.run_backbone

        def watched_backbone(ids, positions, attention, *args):
            if not isinstance(attention, BlockAttention):
                return run_backbone(ids, positions, attention, *args)
            shapes.update((len(ids), *(len(blocks.slots) for blocks in attention._kinds)))
            matrices = [x.weight for x in model.modules() if type(x) is torch.nn.Linear]
            gpu.reset()
            output = run_backbone(ids, positions, attention, *args)
            steps.append((dict(gpu.syncs), {weight.dtype for weight in matrices}, set(gpu.matmuls)))
            return output

        monkeypatch.setattr(model, "run_backbone", watched_backbone)
        before = [weight.dtype for weight in model.parameters()]
        samples = Sampler(model).sample(PROMPTS, range(5), [Sampling(n, stop_tokens=()) for n in (2, 4, 6, 8, 10)])
        assert [weight.dtype for weight in model.parameters()] == before
        return samples, steps, shapes

    [(samples, steps, shapes)] = simulate(work)
    for syncs, dtypes, matmuls in steps:
        assert not syncs and dtypes == {torch.bfloat16}
        assert ("bmm", torch.float32) in matmuls, "the scores are rounded to bfloat16"
    assert len(steps) == 10 and shapes <= {2, 4, 6, 8, 12}
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=0.1)
