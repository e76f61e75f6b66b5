"""A stand-in for `vllm serve`, which samples from a real model on the CPU, for tests that must be quick.

It has only the routes and flags that isograd uses, and hooks with which a test can make it misbehave.
`test_vllm_contract.py` runs against both this and the real engine, and so keeps the two alike.
"""

import argparse
import base64
import copy
import io
import json
import os
import sys
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GENERATE = "/inference/v1/generate"
LOADING = threading.Lock()  # transformers patches torch while it loads, and two loads at once leave it patched
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_tokens": 16, "seed": 0, "stop": [], "stop_token_ids": []}
DEFAULTS |= {"ignore_eos": False, "prompt_logprobs": None, "stream_interval": 1}


def parse_flags(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    for name, default in {
        "port": 0,
        "max-model-len": 512,
        "max-lora-rank": 16,
        "max-num-seqs": 256,
        "max-loras": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("host", "generation-config", "middleware", "gpu-memory-utilization"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--weight-transfer-config", type=json.loads)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--lora-target-modules", nargs="+")
    for name in ("lora", "mixed-moe-lora-format", "return-routed-experts", "sleep-mode"):
        parser.add_argument(f"--enable-{name}", action="store_true")
    parser.add_argument("--return-sampling-mask", action="store_true")
    return parser.parse_args(arguments)


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.body = status, {"error": {"message": message, "code": status}}


def refuse_if(condition, status, message):
    if condition:
        raise Refusal(status, message)


class StandIn(ThreadingHTTPServer):
    """A test may set `before_request(route, body)` and `before_token(settings, tokens)`. Each may raise a `Refusal`.

    routes_called: every route, in order. started: the settings of each request that left the queue.
    """

    request_queue_size = 256

    def __init__(self, arguments, api_key=None):
        self.flags = flags = parse_flags(arguments)
        super().__init__(("127.0.0.1", flags.port), Handler)
        self.url, self.api_key = f"http://127.0.0.1:{self.server_port}", api_key
        self.base, self.tokenizer = self.load(flags.model), AutoTokenizer.from_pretrained(flags.model)
        self.adapters, self.weight_version, self.aborts = {}, "default", 0
        self.is_dead = self.is_paused = self.is_asleep = self.ignores_reloads = False
        self.routes_called, self.started = [], []
        self.before_request = self.before_token = lambda *_: None
        self.queue, self.gpu = threading.Semaphore(flags.max_num_seqs), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def kill(self):
        self.is_dead = True
        self.shutdown()
        self.server_close()

    def load(self, folder):
        with LOADING:
            return AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, self.flags.dtype))

    def answer(self, route, body):
        """A JSON value, or a generator of events."""
        self.routes_called.append(route)
        self.before_request(route, body)
        refuse_if(self.is_asleep and route not in ("/wake_up", "/health"), 400, "the stand-in is asleep")
        match route:
            case "/v1/models":
                return {"data": [{"id": name, "max_model_len": self.flags.max_model_len} for name in self.models()]}
            case "/server_info":
                return self.server_info()
            case "/weight_info":
                return {"weight_version": self.weight_version}
            case "/update_weight_version":
                self.weight_version = body["new_version"]
                return body
            case "/collective_rpc":
                self.reload_weights(Path(body["kwargs"]["weights_path"]))
            case "/get_world_size":
                return {"world_size": 1}
            case "/init_weight_transfer_engine":
                from checks.vllm.socket_group import Receiver

                self.receiver = Receiver(base64.b64decode(body["init_info"]["nccl_unique_id_b64"]))
            case "/start_weight_update":
                self.received = {}
            case "/update_weights":
                info = body["update_info"]
                for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
                    self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
                    self.receiver.broadcast(self.received[name])
            case "/finish_weight_update":
                with self.gpu, LOADING:
                    options = {"config": self.base.config, "state_dict": self.received, "dtype": self.base.dtype}
                    self.base = type(self.base).from_pretrained(None, **options)
            case "/v1/load_lora_adapter":
                self.load_adapter(body["lora_name"], Path(body["lora_path"]), body["is_3d_lora_weight"])
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/pause" | "/resume" | "/abort_requests":
                self.is_paused, self.aborts = route == "/pause", self.aborts + (route != "/resume")
            case "/sleep" | "/wake_up":
                refuse_if(not self.flags.enable_sleep_mode, 500, "sleep mode is not enabled")
                self.is_asleep = route == "/sleep"
            case "/inference/v1/generate":
                refuse_if(body["model"] not in (None, *self.models()), 404, f"`{body['model']}` does not exist.")
                events = self.generate(body, SimpleNamespace(**DEFAULTS | body["sampling_params"]))
                return events if body["stream"] else list(events)[-1]
            case _:
                refuse_if(route != "/health", 404, "Not Found")
        return {}

    def models(self):
        return [self.flags.model, *self.adapters]

    def server_info(self):
        flags = self.flags
        model = {"dtype": f"torch.{flags.dtype}", "logprobs_mode": flags.logprobs_mode}
        lora = {"max_lora_rank": flags.max_lora_rank, "target_modules": flags.lora_target_modules}
        config = {
            "model_config": model | {"return_sampling_mask": flags.return_sampling_mask},
            "weight_transfer_config": flags.weight_transfer_config,
            "lora_config": lora if flags.enable_lora else None,
            "aux_output_config": {"enable_return_routed_experts": flags.enable_return_routed_experts},
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_MAX_STOP_STRINGS": 4}}

    def reload_weights(self, folder):
        for name in {name.partition(".")[0] for file in folder.glob("*.safetensors") for name in load_file(file)}:
            refuse_if(not hasattr(self.base, name), 500, f"There is no module or parameter named {name!r}")
        if not self.ignores_reloads:
            with self.gpu:
                self.base = self.load(folder)

    def load_adapter(self, name, folder, is_3d):
        refuse_if(not self.flags.enable_lora, 500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        is_fused = any(".experts." in key for key in load_file(folder / "adapter_model.safetensors"))
        takes_fused = is_3d and self.flags.enable_mixed_moe_lora_format
        refuse_if(is_fused and not takes_fused, 500, "LoRA adapter 1 contains fused 3D MoE weights")
        if not (self.ignores_reloads and name in self.adapters):
            with self.gpu, LOADING:
                self.adapters[name] = PeftModel.from_pretrained(copy.deepcopy(self.base), folder)

    def generate(self, body, settings):
        refuse_if(self.is_paused, 503, "Generation is paused. Please retry after it resumes.")
        lacks_top_k = settings.temperature == 0 or settings.top_k <= 0
        refuse_if(self.flags.return_sampling_mask and lacks_top_k, 500, "")
        aborts = self.aborts
        with self.queue:
            self.started.append(SimpleNamespace(**vars(settings), cache_salt=body["cache_salt"]))
            prompt, tokens, versions = body["token_ids"], [], []
            generator = torch.Generator().manual_seed(settings.seed)
            while True:
                self.before_token(settings, tokens)
                if self.is_dead:
                    raise ConnectionResetError
                if self.aborts != aborts:
                    yield {"choices": [{"finish_reason": "abort"}]}
                    return
                logits, routes = self.forward(body["model"], prompt + tokens)
                versions.append({"version": self.weight_version})
                choice = self.draw(logits[-1], settings, generator)
                tokens += choice["token_ids"]
                event = {"choices": [choice]}
                if settings.prompt_logprobs is not None:
                    scored = zip(prompt[1:], logits.log_softmax(-1), strict=False)
                    event["prompt_logprobs"] = [None, *({id_: {"logprob": float(row[id_])}} for id_, row in scored)]
                if reason := self.finish_reason(tokens, settings):
                    choice |= {"finish_reason": reason, "weight_versions": versions, "routed_experts": routes}
                yield event
                if reason:
                    return

    @torch.no_grad()
    def forward(self, name, ids):
        """The logits, and the routes as vLLM encodes them: for every layer, with zeros for a dense one."""
        with self.gpu, ExitStack() as hooks:
            model = self.adapters.get(name, self.base)
            shape = len(ids), model.config.num_hidden_layers, getattr(model.config, "num_experts_per_tok", 1)
            routes = np.zeros(shape, np.uint8)
            for path, module in model.named_modules():
                if path.endswith(".experts"):
                    layer = int(path.partition("layers.")[2].partition(".")[0])
                    record = lambda _, inputs, layer=layer: np.copyto(routes[:, layer], inputs[1], "unsafe")  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(record))
            logits = model(torch.tensor([ids])).logits[0].float()
        np.save(file := io.BytesIO(), routes)
        return logits, base64.b64encode(file.getvalue()).decode() if self.flags.enable_return_routed_experts else None

    def draw(self, raw, settings, generator):
        logits = raw / (settings.temperature or 1)
        if settings.top_k > 0:
            logits[logits < logits.topk(min(settings.top_k, len(logits))).values[-1]] = -torch.inf
        if settings.top_p < 1:
            ascending, order = logits.softmax(-1).sort()
            logits[order[:-1][ascending.cumsum(0)[:-1] <= 1 - settings.top_p]] = -torch.inf
        drawn = torch.multinomial(logits.softmax(-1), 1, generator=generator)
        token = int(drawn if settings.temperature else logits.argmax())
        reported = logits if self.flags.logprobs_mode == "processed_logprobs" else raw
        choice = {"token_ids": [token], "logprobs": {"content": [{"logprob": float(reported.log_softmax(-1)[token])}]}}
        if self.flags.return_sampling_mask:
            choice["sampling_mask"] = [logits.isfinite().nonzero()[:, 0].tolist()]
        return choice

    def finish_reason(self, tokens, settings):
        stop_tokens = settings.stop_token_ids + ([] if settings.ignore_eos else [self.base.config.eos_token_id])
        if tokens[-1] in stop_tokens or any(stop in self.tokenizer.decode(tokens) for stop in settings.stop):
            return "stop"
        return "length" if len(tokens) == settings.max_tokens else None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.server.api_key
        try:
            refuse_if(key and self.headers["Authorization"] != f"Bearer {key}", 401, "Unauthorized")
            self.send(200, self.server.answer(self.path.partition("?")[0], json.loads(content or "{}")))
        except Refusal as refusal:
            self.send(refusal.status, refusal.body)

    do_GET = do_POST

    def handle(self):
        with suppress(ConnectionError):  # the client has gone, and its request goes with it
            super().handle()

    def send(self, status, answer):
        self.send_response(status)
        self.end_headers()
        if isinstance(answer, dict):
            self.wfile.write(json.dumps(answer).encode())
            return
        # vLLM's Rust front end starts with an event that holds no token, and has no key for log-probabilities.
        self.wfile.write(b': keep-alive\n\ndata: {"choices": [{"token_ids": []}]}\n\n')
        try:
            for event in answer:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        except Refusal as refusal:
            self.wfile.write(f"data: {json.dumps(refusal.body)}\n\n".encode())
        finally:
            answer.close()
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = StandIn(sys.argv[2:], os.environ.get("VLLM_API_KEY"))
    server.before_request = lambda route, _: print("route", route, flush=True)
    print("pid", os.getpid(), *sys.argv, flush=True)
    threading.Event().wait()
