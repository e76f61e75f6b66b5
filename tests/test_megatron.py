"""Through megatron-core's real schedule, DDP and gradient finalisation, at data 2 x context 2."""

import formulas
import pytest
import torch
from forking import on_ranks
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from pytest import approx

from isograd import Aggregation, Example, InputError, Tokens, losses
from isograd.megatron import MegatronLedger

# By data rank, then micro-batch: the scored tokens of each sequence.
LENGTHS = [[[1], [0]], [[9, 2], [3, 0, 14]]]
FEATURES = torch.randn(29, 6, generator=torch.Generator().manual_seed(0))


class Scores(torch.nn.Module):
    """Per-token log-probabilities. Attention across context ranks would need a GPU."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config=None):
        super().__init__()
        torch.manual_seed(0)
        self.config, self.layer = config, torch.nn.Linear(6, 5)

    def set_input_tensor(self, _):
        pass

    def forward(self, features):
        return self.layer(features).log_softmax(-1)[:, 0]


def megatron_config(**changes):
    options = {"calculate_per_token_loss": True, "finalize_model_grads_func": finalize_model_grads} | changes
    return TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, context_parallel_size=2, **options)


def without_cuda():
    zeros = torch.zeros
    torch.zeros = lambda *args, **kwargs: zeros(*args, **kwargs | {"device": "cpu"})
    torch.cuda.current_device = lambda: "cpu"


def megatron_step(mode, weight, count_first):
    config, loss = megatron_config(), losses.named("sft", Aggregation(mode))
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), Scores(config))
    data_rank, context_rank = parallel_state.get_data_parallel_rank(), parallel_state.get_context_parallel_rank()
    features = FEATURES.split([sum(piece) for pieces in LENGTHS for piece in pieces])[2 * data_rank :]
    pieces = [
        (Tokens(lengths, seq_weights=[weight(n) for n in lengths]), x)
        for lengths, x in zip(LENGTHS[data_rank], features, strict=False)
    ]
    ledger = MegatronLedger(config)
    if count_first:
        ledger.count(loss(tokens.with_inputs(logprobs=torch.zeros(len(x)))) for tokens, x in pieces)

    def forward_step(iterator, model):
        tokens, x = next(iterator)
        places = torch.arange(len(x)).tensor_split([len(x) // 3])[context_rank]  # uneven, and sometimes empty

        def loss_func(own):
            return ledger.result(loss(tokens.with_inputs(logprobs=ledger.assemble(own, places, len(x)))))

        return model(x[places]), loss_func

    options = {"num_microbatches": 2, "seq_length": 1, "micro_batch_size": 1}
    get_forward_backward_func()(forward_step_func=forward_step, data_iterator=iter(pieces), model=model, **options)
    return ledger.settle()["loss"], torch.cat([p.main_grad.flatten() for p in model.parameters()]).double()


def test_megatrons_scaling_leaves_the_gradient_right():
    cases = [
        ("token_mean", lambda _: 1, False),
        ("seq_mean_token_mean", lambda _: 1, False),
        ("seq_mean_token_mean", lambda n: 0.3 + n, True),
        ("token_sum", lambda _: 1, True),
    ]

    def work(_):
        without_cuda()
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        return [megatron_step(*case) for case in cases]

    model, lengths = Scores(), [n for pieces in LENGTHS for piece in pieces for n in piece]
    for results in on_ranks(4, work):
        for (mode, weight, _), (loss, gradient) in zip(cases, results, strict=True):
            right = formulas.aggregate(
                (-model(FEATURES)).split(lengths), [Example([], [], [], weight(n)) for n in lengths], mode
            )
            assert loss == approx(right.item())
            assert formulas.distance(gradient, formulas.gradient(right, model)) < 1e-6


@pytest.mark.parametrize(
    "change", [{"calculate_per_token_loss": False}, {"finalize_model_grads_func": None}, {"moe_aux_loss_coeff": 0.1}]
)
def test_a_configuration_that_depends_on_the_cut_is_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        MegatronLedger(megatron_config(**change))
