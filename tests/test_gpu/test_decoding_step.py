"""The decoding step on the simulated CUDA device."""

import itertools

import formulas
import pytest
import tiny
import torch
from simulated_cuda import simulate

from isograd import Example, LanguageModel, Notice, Sampler, Sampling
from isograd.sampling.decode.block_attention import BlockAttention
from isograd.sampling.decode.graphs import StepGraphs
from isograd.sampling.decode.padding import GraphPadding
from isograd.sampling.scheduler import Scheduler

PROMPTS = [list(range(3, 60))] * 3 + [[5], list(range(20, 37))]


@pytest.mark.parametrize("lora", [False, True])
def test_it_waits_for_no_host_casts_no_weight_and_has_few_shapes(lora, monkeypatch):
    stock = tiny.with_lora(tiny.model(), ["q_proj", "up_proj"]) if lora else tiny.model()
    stock = stock.bfloat16().float()

    def work(gpu):
        model, steps, shapes = LanguageModel(stock.cuda()), [], set()
        run_backbone = model.run_backbone

        def watched_backbone(ids, positions, attention, *args, **options):
            if not isinstance(attention, BlockAttention):
                return run_backbone(ids, positions, attention, *args, **options)
            shapes.update((len(ids), *(len(blocks.slots) for blocks in attention._kinds)))
            matrices = [x.weight for x in model.modules() if type(x) is torch.nn.Linear]
            gpu.reset()
            output = run_backbone(ids, positions, attention, *args, **options)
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
    assert steps and shapes <= {1, 2, 4, 8, 16}
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=0.1)


def test_an_adapter_adds_two_matmuls_to_a_layer_and_no_other_kernel():
    def work(gpu):
        launches = []
        for targets in (["q_proj"], ["q_proj", "up_proj"]):
            scheduler = Scheduler(LanguageModel(tiny.with_lora(tiny.model(), targets).cuda()))
            scheduler._graphs._is_on = False
            for token in (5, 6):  # the first also casts the weights
                gpu.reset()
                scheduler.submit([token], Sampling(1), 0, None)
                scheduler.run(None)
            launches.append(gpu.launches.copy())
        return dict(launches[1] - launches[0])

    layers = tiny.model().config.num_hidden_layers
    assert simulate(work) == [{"mm": layers, "addmm_": layers}]


def greedy(stock, prompt, count):
    ids = stock.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_replayed_graphs_give_the_greedy_tokens_of_generate(family):
    lengths = [12, 12, 5, 20, 20]

    def work(gpu):
        stock = tiny.model(family)
        stock.set_experts_implementation("batched_mm")
        sampler = Sampler(LanguageModel(stock.cuda(), dtype=torch.float32))
        samples = sampler.sample(PROMPTS, range(5), [Sampling(n, temperature=0, stop_tokens=()) for n in lengths])
        return [sample.tokens for sample in samples], gpu.launches["graph"]

    [(replies, replays)] = simulate(work)
    assert replies == [greedy(tiny.model(family), *request) for request in zip(PROMPTS, lengths, strict=True)]
    assert replays >= 14


def test_spare_rows_read_one_block_each_and_no_requests_keys(monkeypatch):
    def work(gpu):
        seen, init = [], BlockAttention.__init__

        def watched(self, layers, windows, slots, sharing, *more):
            seen.append(([len(own) for own in slots], sharing))
            init(self, layers, windows, slots, sharing, *more)

        monkeypatch.setattr(BlockAttention, "__init__", watched)
        Sampler(LanguageModel(tiny.model().cuda())).sample(PROMPTS[2:], range(3), Sampling(1))
        return seen

    assert simulate(work) == [[([57, 1, 17, 1], [])]]


def test_blocks_keep_their_size_until_half_is_spare_or_the_rows_change():
    padding = GraphPadding()
    assert padding.rows(100) == 128
    counts = [100, 129, 1025, 1537, 1025, 1024, 513, 16, 3]
    assert [padding.blocks("own", count) for count in counts] == [128, 256, 1536, 2048, 2048, 1024, 1024, 16, 16]
    for change in (lambda: padding.rows(64), padding.forget):
        assert padding.blocks("own", 4000) == padding.blocks("own", 3000) == 4096
        change()
        assert padding.blocks("own", 3000) == 3072


def test_a_cache_that_grows_is_captured_again_with_no_eager_step(monkeypatch):
    monkeypatch.setattr("isograd.sampling.cache.prefix._FIRST_SIZE", 20)
    monkeypatch.setattr("isograd.sampling.decode.cached._FIRST_SLOTS_ON_GPU", 0)

    def work(gpu):
        sampler = Sampler(LanguageModel(tiny.model().cuda(), dtype=torch.float32))
        (sample,) = sampler.sample(PROMPTS[4:], [0], Sampling(10, temperature=0, stop_tokens=()))
        return sample.tokens, gpu.launches["capture"], gpu.launches["graph"]

    assert simulate(work) == [(greedy(tiny.model(), PROMPTS[4], 10), 2, 9)]


@pytest.mark.parametrize("change", ["values", "addresses", "scale"])
def test_graphs_follow_the_weights(change):
    def changed(stock):
        for name, weight in stock.named_parameters():
            if change == "values" and weight.requires_grad:
                weight.data.neg_()
            elif change == "addresses" and "down_proj" in name:
                weight.data = -weight.data
        for layer in (x for x in stock.modules() if change == "scale" and hasattr(x, "set_scale")):
            layer.set_scale("default", -1)
        return stock

    def adapted():
        return tiny.with_lora(tiny.model().bfloat16().float(), ["v_proj", "up_proj"])

    def work(gpu):
        model = LanguageModel(adapted().cuda())
        scheduler = Scheduler(model)
        for version in range(2):
            gpu.reset()
            reply = scheduler.submit(PROMPTS[4], Sampling(8, stop_tokens=()), 0, version)
            scheduler.run(version)
            changed(model)
        return reply.result(), gpu.launches["capture"], gpu.launches["graph"]

    [(sample, captures, replays)] = simulate(work)
    right = formulas.logprobs(changed(adapted()), Example.from_completion(PROMPTS[4], sample.tokens))
    assert sample.logprobs == pytest.approx(right.tolist(), abs=0.1)
    assert (captures, replays) == ((0, 8) if change == "values" else (1, 7))


@pytest.mark.parametrize(("fault", "words"), [("waits", "cannot be captured"), ("counts", "its replay differs")])
def test_a_model_that_no_graph_can_hold_runs_eagerly(fault, words):
    def work(gpu):
        model, calls = LanguageModel(tiny.model().cuda(), dtype=torch.float32), itertools.count()

        def hook(_, __, output):
            if fault == "waits":
                output.sum().item()
            return output * 2 if fault == "counts" and gpu.capturing and next(calls) == 0 else output

        model.stock.model.layers[0].mlp.register_forward_hook(hook)
        with pytest.warns(Notice, match=words):
            return Sampler(model).sample(PROMPTS[4:], [0], Sampling(6, temperature=0, stop_tokens=()))[0].tokens

    assert simulate(work) == [greedy(tiny.model(), PROMPTS[4], 6)]


def test_a_graph_that_is_dropped_before_its_check_is_still_checked_on_other_inputs():
    def work(gpu):
        graphs, results = StepGraphs(LanguageModel(tiny.model().cuda(), dtype=torch.float32), int8=False), []
        with pytest.warns(Notice, match="its replay differs"):
            for number in range(1, 6):
                ones = torch.ones(2, device="cuda")
                (output,) = graphs.run(lambda ones=ones, number=number: [ones * number], [ones])
                results.append(output[0].item())
                if number == 1:
                    graphs.clear()
        return results

    assert simulate(work) == [[1, 2, 3, 4, 5]]


def test_the_device_rejects_a_replay_over_a_tensor_that_has_moved():
    def work(gpu):
        weight, graph = torch.nn.Parameter(torch.ones(3, device="cuda"), False), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, torch.cuda.graph_pool_handle()):
            doubled = weight * 2
        weight.fill_(4), graph.replay()
        weight.data = weight.data.clone()
        with pytest.raises(RuntimeError, match="freed, moved or resized"):
            graph.replay()
        return doubled.tolist()

    assert simulate(work) == [[8, 8, 8]]
