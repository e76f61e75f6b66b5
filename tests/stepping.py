"""One step of the engine, with the gradient read where the optimiser reads it."""

import formulas
import pytest
import torch

from isograd import Engine

BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5}


class Recorder(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        self.gradient = torch.cat([p.grad.flatten() for p in self.param_groups[0]["params"]]).double()


def step(model, calls, loss, temperature=1.0, teacher=None, max_grad_norm=0.0, **cut):
    engine = Engine(model, Recorder(formulas.trainable(model)), **cut)
    for batch in calls:
        engine.forward_backward(batch, loss, temperature=temperature, teacher=teacher)
    return engine.optim_step(max_grad_norm), engine.optimizer.gradient


def assert_matches(seen, right, bound=1e-10):
    """Each is (metrics, gradient)."""
    assert formulas.distance(seen[1], right[1]) < bound
    expected = {name: float(value) for name, value in right[0].items()} | {"grad_norm": float(right[1].norm())}
    assert {name: seen[0][name] for name in expected} == pytest.approx(expected, rel=bound, abs=bound / 10)


def with_rollout(model, examples, temperature=1.0):
    """Inputs near the model's own log-probabilities, so that some ratios clip and some do not."""
    generator, result = torch.Generator().manual_seed(1), []
    for example in examples:
        p = formulas.logprobs(model, example, temperature).detach().cpu()
        noise = torch.randn(5, len(p), generator=generator, dtype=torch.float64)
        old = p + 0.3 * noise[0]
        inputs = {"old_logprobs": old, "sampler_logprobs": old + 0.4 * noise[1], "ref_logprobs": p + 0.5 * noise[2]}
        inputs |= {"teacher_logprobs": p + noise[3], "advantages": torch.randn((), generator=generator)}
        result.append(example.with_inputs(**inputs, returns=noise[4], old_values=0.3 * noise[3]))
    return result
