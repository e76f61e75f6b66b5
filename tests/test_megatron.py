"""Through megatron-core's real schedule, DDP and gradient finalisation, on CPU ranks."""

from contextlib import nullcontext
from types import SimpleNamespace

import formulas
import pytest
import tiny
import torch
from forking import on_ranks
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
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
    """All that Megatron assumes of a GPU on these paths. For a forked rank, since nothing is put back."""
    zeros = torch.zeros
    torch.zeros = lambda *args, **kwargs: zeros(*args, **kwargs | {"device": "cpu"})  # the schedule's token count
    torch.cuda.current_device = lambda: "cpu"  # buffers of gradients, collectives and pipeline stages
    torch.cuda.synchronize = lambda: None  # after each exchange between stages
    torch.Tensor.cuda = lambda tensor: tensor  # the embedding that the first and last stage share
    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=nullcontext)  # around dropout, which is 0
    torch.compiler.set_stance("force_eager")  # only to save time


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


def test_the_gradient_is_the_uncut_one_under_data_and_context_parallelism():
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


# Megatron's GPTModel under tensor and pipeline parallelism, against the same Llama in stock transformers.

# Of tiny.ragged(), by data rank: they have from 0 to 35 scored tokens, and from 1 to 3 sequences.
MICRO_BATCHES = [[[0], [5], [1, 8, 4]], [[3], [6, 7], [2, 9]]]
# (aggregation, whether examples have weights, whether the step is counted first)
CASES = [("token_mean", False, False), ("seq_mean_token_mean", False, False), ("group_mean_token_mean", True, True)]


def in_megatrons_layout(llama):
    """This rank's part of a Llama's weights or gradients, under GPTModel's names. Each stage counts layers from 0."""
    size, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    stages, stage = (
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_rank(),
    )

    def own(name, dim=0):
        return llama[f"model.{name}.weight"].chunk(size, dim)[rank]

    result = dict.fromkeys(["embedding.word_embeddings", "output_layer"], own("embed_tokens"))
    result["decoder.final_layernorm"] = llama["model.norm.weight"]
    for index in range(2 // stages):
        layer = f"layers.{stage + index}"
        by_group = [own(f"{layer}.self_attn.{x}_proj").unflatten(0, (2 // size, -1)) for x in "qkv"]
        parts = {
            "input_layernorm": llama[f"model.{layer}.input_layernorm.weight"],
            "self_attention.linear_qkv": torch.cat(by_group, 1).flatten(0, 1),
            "self_attention.linear_proj": own(f"{layer}.self_attn.o_proj", 1),
            "pre_mlp_layernorm": llama[f"model.{layer}.post_attention_layernorm.weight"],
            "mlp.linear_fc1": torch.cat([own(f"{layer}.mlp.gate_proj"), own(f"{layer}.mlp.up_proj")]),
            "mlp.linear_fc2": own(f"{layer}.mlp.down_proj", 1),
        }
        result |= {f"decoder.layers.{index}.{name}": part for name, part in parts.items()}
    return {f"{name}.weight": part for name, part in result.items()}


def gpt_model(llama, tensor, pipeline):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        layernorm_epsilon=llama.config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        pipeline_dtype=torch.float32,
        deallocate_pipeline_outputs=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # which variable_seq_lengths asks for, even without experts
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=tiny.VOCABULARY,
        max_sequence_length=64,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
    )
    weights = in_megatrons_layout(llama.state_dict())
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)


def run_schedule(model, micro_batches, loss_func):
    """`loss_func(examples, logprobs)` gets the log-probabilities of a micro-batch's scored tokens."""

    def forward_step(iterator, model):
        examples = next(iterator)
        length = max(len(example.input_ids) for example in examples)
        ids, labels = torch.zeros(2, len(examples), length, dtype=torch.long)
        scored = torch.zeros_like(ids, dtype=torch.bool)
        for row, example in enumerate(examples):
            ids[row, : len(example.input_ids)] = torch.tensor(example.input_ids)
            labels[row, example.positions], scored[row, example.positions] = torch.tensor(example.targets), True
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        return model(ids, None, future, labels=labels), lambda nll: loss_func(examples, -nll[scored])

    model.zero_grad_buffer()
    options = {"num_microbatches": len(micro_batches), "seq_length": 1, "micro_batch_size": 1}
    get_forward_backward_func()(
        forward_step_func=forward_step, data_iterator=iter(micro_batches), model=model, **options
    )


def gpt_step(model, mode, weighted, count_first):
    examples, loss = tiny.ragged(weights=weighted), losses.named("sft", Aggregation(mode))
    by_rank = MICRO_BATCHES[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    micro_batches = [[examples[index] for index in indices] for own in by_rank for indices in own]

    def entries(examples, logprobs):
        lengths, weights, groups = zip(*[(len(e.targets), e.weight, e.group) for e in examples], strict=True)
        return loss(Tokens(list(lengths), seq_weights=list(weights), group_ids=list(groups), logprobs=logprobs))

    ledger = MegatronLedger(model.config)  # on every stage, as a script that all ranks run would do
    if count_first:
        ledger.count(entries(batch, torch.zeros(sum(len(e.targets) for e in batch))) for batch in micro_batches)
    run_schedule(model, micro_batches, lambda *arguments: ledger.result(entries(*arguments)))
    return ledger.settle()


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "pipeline", "data"), [(2, 1, 1), (1, 2, 1), (2, 2, 2)])
def test_the_gradient_is_the_uncut_one_under_tensor_and_pipeline_parallelism(tensor, pipeline, data):
    llama, reference, uncut = tiny.model(), tiny.model(dtype=torch.float64), []
    for mode, weighted, _ in CASES:
        examples = tiny.ragged(weights=weighted)
        loss = formulas.aggregate([-formulas.logprobs(reference, example) for example in examples], examples, mode)
        names, parameters = zip(*reference.named_parameters(), strict=True)
        uncut.append((loss.item(), dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))))

    def work(_):
        without_cuda()
        parallel_state.initialize_model_parallel(tensor, pipeline)
        model, results = gpt_model(llama, tensor, pipeline), []
        for case, (_, gradients) in zip(CASES, uncut, strict=True):
            metrics, right = gpt_step(model, *case), in_megatrons_layout(gradients)
            own = model.module.named_parameters()
            results.append((metrics, max(formulas.distance(p.main_grad.double(), right[name]) for name, p in own)))
        return parallel_state.is_pipeline_last_stage(), results

    for is_last_stage, results in on_ranks(tensor * pipeline * data, work):
        for (metrics, worst_distance), (loss, _) in zip(results, uncut, strict=True):
            assert worst_distance < 1e-5
            assert (metrics["loss"] == approx(loss)) if is_last_stage else (metrics == {})


def test_a_result_without_a_gradient_is_refused_since_the_stage_before_would_wait_for_ever():
    def work(_):
        parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
        entries = losses.named("sft")(Tokens([0], logprobs=torch.zeros(0)))
        with torch.no_grad():  # an evaluation
            MegatronLedger(megatron_config()).result(entries)
        with pytest.raises(InputError, match="empty slice"):
            MegatronLedger(megatron_config()).result(entries)
        with pytest.raises(InputError, match="clip_grad"):
            MegatronLedger(megatron_config()).settle(max_grad_norm=1.0)

    on_ranks(2, work)


@pytest.mark.parametrize(
    "change", [{"calculate_per_token_loss": False}, {"finalize_model_grads_func": None}, {"moe_aux_loss_coeff": 0.1}]
)
def test_a_configuration_that_depends_on_the_cut_is_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        MegatronLedger(megatron_config(**change))
