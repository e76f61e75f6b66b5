"""A stand-in for `vllm serve`, after the source of vLLM 0.35.0, that samples from a real model on the CPU.

It has vLLM's routes, defaults, limits and messages, a queue, and a prefix cache of real keys and values that goes
stale as vLLM's does. It is stricter in one way: a field that vLLM would ignore is refused.
"""

import copy
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

BLOCK = 2  # tokens in a block of the prefix cache. vLLM has 16, and the tests' prompts are short
# The fields of a request, with their defaults. generation_config.json replaces those of the first kind.
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "skip_special_tokens": True}
SAMPLING_DEFAULTS |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
OTHER_DEFAULTS = {"max_tokens": 16, "stop": [], "stop_token_ids": [], "spaces_between_special_tokens": True}
OTHER_DEFAULTS |= dict.fromkeys(["model", "prompt", "seed", "logprobs", "prompt_logprobs", "cache_salt"])
OTHER_DEFAULTS |= {"stream": False, "stream_interval": 1, "watermarking": None, "include_stop_str_in_output": False}
OTHER_DEFAULTS |= {"ignore_eos": False, "return_token_ids": False, "return_weight_versions": False}
DEV_ROUTES = ("/server_info", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/weight_info")


@dataclass
class Flags:
    """The server's flags and environment. The defaults are those that docs/scaling.md asks for, or else vLLM's."""

    dtype: torch.dtype = torch.float32
    logprobs_mode: str = "processed_logprobs"
    max_model_len: int = 512
    max_num_seqs: int = 256
    generation_config: dict = field(default_factory=dict)  # what the model's generation_config.json adds
    override_generation_config: dict = field(default_factory=dict)
    watermark_config: dict | None = None
    logits_processors: list | None = None
    skip_tokenizer_init: bool = False
    api_key: str | None = None
    enable_lora: bool = True
    max_lora_rank: int = 16
    lora_target_modules: list | None = None
    enable_lora_embedding_modules: bool = False
    enable_mixed_moe_lora_format: bool = False
    VLLM_SERVER_DEV_MODE: bool = True
    VLLM_ALLOW_RUNTIME_LORA_UPDATING: bool = True
    VLLM_MAX_STOP_STRINGS: int = 4
    VLLM_MAX_STOP_TOKEN_IDS: int = 128


class Refusal(Exception):
    def __init__(self, status, message, param=None):
        self.status, self.body = status, {"error": {"message": message, "param": param, "code": status}}


def refuse_if(condition, status, message, param=None):
    if condition:
        raise Refusal(status, message, param)


class VLLMServer(ThreadingHTTPServer):
    """A test may set these, to act in the middle of the server's work. Each may raise a `Refusal`.

    before_request(route, body); before_token(request, tokens so far).
    """

    request_queue_size = 256

    def __init__(self, folder, **flags):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.flags = f"http://127.0.0.1:{self.server_port}", Flags(**flags)
        self.base = AutoModelForCausalLM.from_pretrained(folder, dtype=self.flags.dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.adapters = {}  # name -> (path, model)
        self.weight_version = "default"
        self.blocks = {}  # (salt, adapter's name and path, ids up to the block's end) -> keys and values by layer
        self.cache_hits = 0
        self.running = 0  # requests that hold blocks
        self.started = []  # the completion requests that left the queue
        self.ignores_reloads = False
        self.missing_routes = ()
        self.before_request = self.before_token = lambda *_: None
        self.queue, self.gpu = threading.Semaphore(self.flags.max_num_seqs), threading.RLock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, route, body):
        """A JSON value, text, or a generator of events."""
        routes = {
            "/v1/models": self.models,
            "/v1/completions": self.complete,
            "/v1/load_lora_adapter": self.load_lora_adapter,
            "/server_info": self.server_info,
            "/collective_rpc": self.collective_rpc,
            "/reset_prefix_cache": self.reset_prefix_cache,
            "/update_weight_version": self.update_weight_version,
            "/weight_info": lambda: {"weight_version": self.weight_version},
        }
        missing = [*self.missing_routes, *(() if self.flags.VLLM_SERVER_DEV_MODE else DEV_ROUTES)]
        missing += [] if self.flags.VLLM_ALLOW_RUNTIME_LORA_UPDATING else ["/v1/load_lora_adapter"]
        refuse_if(route not in routes or route in missing, 404, "Not Found")
        self.before_request(route, body)
        return routes[route](**body)

    def models(self):
        return {
            "data": [{"id": "base", "max_model_len": self.flags.max_model_len}, *({"id": n} for n in self.adapters)]
        }

    def server_info(self, config_format="text"):
        flags = vars(self.flags)
        names = ["logprobs_mode", "max_model_len", "override_generation_config", "logits_processors"]
        model = {name: flags[name] for name in [*names, "skip_tokenizer_init"]} | {"dtype": str(self.flags.dtype)}
        lora = {
            "max_lora_rank": self.flags.max_lora_rank,
            "target_modules": self.flags.lora_target_modules,
            "enable_embedding_modules": self.flags.enable_lora_embedding_modules,
        }
        config = {"model_config": model, "lora_config": lora if self.flags.enable_lora else None}
        config["watermark_config"] = self.flags.watermark_config
        environment = {name: value for name, value in flags.items() if name.startswith("VLLM_")}
        return {"vllm_config": config if config_format == "json" else str(config), "vllm_env": environment}

    def update_weight_version(self, new_version):
        self.weight_version = new_version
        return {"success": True, "new_version": new_version}

    def reset_prefix_cache(self):
        if not self.running:
            self.blocks.clear()
        return {"success": not self.running}

    def collective_rpc(self, method, kwargs):
        refuse_if(method != "reload_weights" or set(kwargs) != {"weights_path"}, 500, "no such method")
        folder = Path(kwargs["weights_path"])
        for name in {name.partition(".")[0] for file in folder.glob("*.safetensors") for name in load_file(file)}:
            refuse_if(not hasattr(self.base, name), 500, f"There is no module or parameter named {name!r}")
        if not self.ignores_reloads:
            with self.gpu:
                self.base = AutoModelForCausalLM.from_pretrained(folder, dtype=self.flags.dtype)
                self.adapters = {name: (path, self.with_adapter(path)) for name, (path, _) in self.adapters.items()}
        return {"results": [None]}

    def load_lora_adapter(self, lora_name, lora_path, load_inplace=False, is_3d_lora_weight=False):
        refuse_if(lora_name in self.adapters and not load_inplace, 400, "The lora adapter has already been loaded.")
        refuse_if(not self.flags.enable_lora, 500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        rank, limit = json.loads(Path(lora_path, "adapter_config.json").read_text())["r"], self.flags.max_lora_rank
        refuse_if(rank > limit, 500, f"LoRA rank {rank} is greater than max_lora_rank {limit}.")
        is_fused = any(".experts." in name for name in load_file(Path(lora_path, "adapter_model.safetensors")))
        takes_fused = is_3d_lora_weight and self.flags.enable_mixed_moe_lora_format
        refuse_if(is_fused and not takes_fused, 500, "LoRA adapter 1 contains fused 3D MoE weights")
        if not (self.ignores_reloads and lora_name in self.adapters):
            with self.gpu:
                self.adapters[lora_name] = (lora_path, self.with_adapter(lora_path))
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    @torch.no_grad()
    def with_adapter(self, path):
        model = PeftModel.from_pretrained(copy.deepcopy(self.base), path)
        for name, weight in model.named_parameters():
            if ".lora_" in name and not self.has_lora_on(name.partition(".lora_")[0].rpartition(".")[2]):
                weight.zero_()  # without a word to the client
        return model

    def has_lora_on(self, module):
        if self.flags.lora_target_modules is None:
            return self.flags.enable_lora_embedding_modules or module not in ("embed_tokens", "lm_head")
        fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
        return any(module in (target, *fused.get(target, ())) for target in self.flags.lora_target_modules)

    def complete(self, **body):
        request = self.validated(body)
        events = self.generate(request)
        return events if request.stream else next(events)

    def validated(self, body):
        flags = self.flags
        unknown = body.keys() - SAMPLING_DEFAULTS.keys() - OTHER_DEFAULTS.keys()
        refuse_if(unknown, 400, f"unknown fields: {unknown}")
        configured = flags.generation_config | flags.override_generation_config
        defaults = {name: configured.get(name, default) for name, default in SAMPLING_DEFAULTS.items()}
        request = SimpleNamespace(**defaults | OTHER_DEFAULTS | {k: v for k, v in body.items() if v is not None})

        refuse_if(request.model not in (None, "base", *self.adapters), 404, "The model does not exist.")
        for name, limit in (("stop", flags.VLLM_MAX_STOP_STRINGS), ("stop_token_ids", flags.VLLM_MAX_STOP_TOKEN_IDS)):
            refuse_if(len(vars(request)[name]) > limit, 400, f"List should have at most {limit} items", f"body.{name}")
        refuse_if(request.stop and flags.skip_tokenizer_init, 400, "stop strings need a tokenizer")
        too_long = len(request.prompt) + request.max_tokens > flags.max_model_len
        refuse_if(too_long, 400, f"This model's maximum context length is {flags.max_model_len} tokens.")
        salt = request.cache_salt
        refuse_if(salt is not None and (not 0 < len(salt) <= 128 or set(salt) & set("@/\\\0")), 400, "bad cache_salt")
        refuse_if(not -(2**63) <= (request.seed or 0) < 2**63, 400, "bad seed")
        lora_on_head = flags.enable_lora and self.has_lora_on("lm_head")
        refuse_if(request.prompt_logprobs is not None and lora_on_head, 400, "prompt_logprobs are unsupported")

        cap = flags.override_generation_config.get("max_new_tokens", request.max_tokens)
        request.max_tokens = min(request.max_tokens, cap)
        request.temperature = request.temperature and max(request.temperature, 0.01)
        if not request.ignore_eos:
            request.stop_token_ids = [*request.stop_token_ids, 2, *flags.generation_config.get("eos_token_id", ())]
        return request

    def generate(self, request):
        """A request's events: one in all, unless it is streamed."""
        with self.queue:
            self.started.append(request)
            with self.gpu:
                self.running += 1
            try:
                yield from self.decode(request)
            finally:
                with self.gpu:
                    self.running -= 1

    def decode(self, request):
        tokens, logprobs, versions, sent, reason, cache = [], [], [], 0, None, None
        generator = torch.Generator().manual_seed(request.seed or 0)
        while not reason:
            self.before_token(request, tokens)
            with self.gpu:
                logits, cache = self.forward(request, request.prompt + tokens, cache)
                versions.append(self.weight_version)
            if not tokens:
                prompt_logprobs = logits.log_softmax(-1)
            processed = self.processed(logits[-1], request, tokens)
            drawn = torch.multinomial(processed.softmax(-1), 1, generator=generator)
            tokens.append(int(drawn if request.temperature else processed.argmax()))
            reported = processed if self.flags.logprobs_mode == "processed_logprobs" else logits[-1]
            logprobs.append(float(reported.log_softmax(-1)[tokens[-1]]))

            text = self.text(tokens, request)
            if tokens[-1] in request.stop_token_ids or any(stop in text for stop in request.stop):
                reason = "stop"
            elif len(tokens) == request.max_tokens:
                reason = "length"
            if not reason and not (request.stream and (not sent or len(tokens) - sent >= request.stream_interval)):
                continue

            # U+2028 is a line end to Python's `str`, and vLLM sends it unescaped.
            choice = {"text": self.text(tokens[sent:], request) + "\u2028", "finish_reason": reason}
            choice["token_ids"] = tokens[sent:] if request.return_token_ids else None
            choice["logprobs"] = None if request.logprobs is None else {"token_logprobs": logprobs[sent:]}
            if reason and request.return_weight_versions:
                choice["weight_versions"] = [{"version": version} for version in dict.fromkeys(versions)]
            if request.prompt_logprobs is not None and not request.stream:
                scored = zip(request.prompt[1:], prompt_logprobs, strict=False)
                choice["prompt_logprobs"] = [None, *({token: {"logprob": float(row[token])}} for token, row in scored)]
            sent = len(tokens)
            yield {"choices": [choice]}

    def text(self, tokens, request):
        pieces = [self.tokenizer.decode([token], skip_special_tokens=request.skip_special_tokens) for token in tokens]
        text, special = "", self.tokenizer.all_special_ids
        for index, piece in enumerate(pieces):
            between_special = index and tokens[index] in special and tokens[index - 1] in special
            text += " " * bool(piece and between_special and request.spaces_between_special_tokens) + piece
        return text

    @torch.no_grad()
    def forward(self, request, ids, cache):
        """The logits of the ids that were not cached. Nothing in a block's key says which weights computed it."""
        path, model = self.adapters.get(request.model, (None, self.base))

        def key(end):
            return request.cache_salt, path and (request.model, path), tuple(ids[:end])

        if cache is None:
            cache = DynamicCache()
            for end in range(BLOCK, len(ids), BLOCK):  # the last token is always computed
                if key(end) not in self.blocks or request.prompt_logprobs is not None:
                    break
                self.cache_hits += 1
                for layer, (keys, values) in enumerate(self.blocks[key(end)]):
                    cache.update(keys, values, layer)
        logits = model(torch.tensor([ids[cache.get_seq_length() :]]), cache=cache).logits[0].float()
        for end in range(BLOCK, len(ids) + 1, BLOCK):
            if key(end) not in self.blocks:
                block = slice(end - BLOCK, end)
                self.blocks[key(end)] = [(layer.keys[:, :, block], layer.values[:, :, block]) for layer in cache.layers]
        return logits, cache

    def processed(self, logits, request, tokens):
        """Penalties, the temperature, min-p, top-k and top-p, in vLLM's order."""
        logits, seen, penalty = logits.clone(), list({*request.prompt, *tokens}), request.repetition_penalty
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=len(logits))
        logits -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
        watermark = self.flags.watermark_config
        if watermark is not None and (request.watermarking is not False or watermark.get("enforce")):
            logits[::2] += 1  # not one of vLLM's algorithms, but like them it changes what is drawn
        if not request.temperature:
            return logits
        logits /= request.temperature
        probabilities = logits.softmax(-1)
        logits[probabilities < request.min_p * probabilities.max()] = -torch.inf
        if request.top_k > 0:
            logits[logits < logits.topk(min(request.top_k, len(logits))).values[-1]] = -torch.inf
        if request.top_p < 1:
            ascending, order = logits.softmax(-1).sort()
            logits[order[:-1][ascending.cumsum(0)[:-1] <= 1 - request.top_p]] = -torch.inf
        return logits


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route, _, query = self.path.partition("?")
        body = {}
        if self.command == "POST":
            content = self.rfile.read(int(self.headers["Content-Length"]))
            if not content:
                return  # the client has gone
            body = json.loads(content)
        body |= dict([query.split("=")] if query else [])
        key = self.server.flags.api_key
        try:
            if key and route.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
                self.send(401, {"error": "Unauthorized"})
            else:
                self.send(200, self.server.answer(route, body))
        except Refusal as refusal:
            self.send(refusal.status, refusal.body)

    def handle(self):
        with suppress(ConnectionError):  # the client has gone, and its request goes with it
            super().handle()

    do_GET = do_POST

    def send(self, status, answer):
        self.send_response(status)
        self.end_headers()
        if isinstance(answer, dict | str):
            self.wfile.write((answer if isinstance(answer, str) else compact(answer)).encode())
            return
        self.wfile.write(b": keep-alive\n\n")
        try:
            for event in answer:
                self.wfile.write(f"data: {compact(event)}\n\n".encode())
        except Refusal as refusal:
            self.wfile.write(f"data: {compact(refusal.body)}\n\n".encode())
        finally:
            answer.close()
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
