"""Tiny random vision-language models, records with images, and what stock transformers computes for them."""

import json
from pathlib import Path

import calculator
import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3", "llava", "internvl")
SGD = "--optimizer sgd --lr 1 --max-grad-norm 0 --steps 1 --no-shuffle"
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TEXT = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 4096, "pad_token_id": 0}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def _qwen(family, words):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{key}_token_id": _added(words, f"<|{name}|>") for key, name in names.items()}
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text = {"rope_parameters": rope}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
    tower["out_hidden_size"] = 32
    tower |= {"window_size": 16, "fullatt_block_indexes": [1]} if "2_5" in family else {"num_position_embeddings": 16}
    if family == "qwen3_vl":
        tower["deepstack_visual_indexes"] = [0]
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    return "<|vision_start|><|image_pad|><|vision_end|>", text, tower, ids, images, {}


def _gemma3(_, words):
    ids = {f"{name}_token_index": _added(words, f"<{name}>", f"{name}_token") for name in ("boi", "eoi", "image")}
    tower = _TOWER | {"image_size": 24, "vision_use_head": False}
    images = hf.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    text = _WINDOWS | {"query_pre_attn_scalar": 16}
    return "<boi>", text, tower, ids | {"mm_tokens_per_image": 9}, images, {"image_seq_length": 9}


def _gemma4(_, words):
    names = ("boi", "eoi", "image", "audio", "boa", "eoa")
    ids = {f"{name}_token_id": _added(words, f"<{name}>", f"{name}_token") for name in names}
    ids["video_token_id"] = _added(words, "<|video|>")
    text = _WINDOWS | {"use_bidirectional_attention": "vision", "global_head_dim": 16}
    text |= {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 4}
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 64}
    images = hf.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    return "<image>", text, tower, ids, images, {"image_seq_length": 70}


def _idefics3(_, words):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    for token in ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles):
        _added(words, token)
    ids = {"image_token_id": _added(words, "<image>"), "scale_factor": 2, "pad_token_id": 0}
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return "<image>", {"model_type": "llama"}, _TOWER | {"image_size": 16}, ids, images, {"image_seq_len": 4}


def _llava(_, words):
    ids = {"image_token_index": _added(words, "<image>", "image_token")}
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tower = _TOWER | {"model_type": "clip_vision_model", "image_size": 12}
    return "<image>", {"model_type": "llama"}, tower, ids, images, options


def _internvl(_, words):
    for name in ("start_image", "end_image", "video"):
        _added(words, f"<{name}>", f"{name}_token")
    ids = {"image_token_id": _added(words, "<context>", "context_image_token"), "image_seq_length": 4}
    images = hf.GotOcr2ImageProcessorPil(size={"height": 16, "width": 16}, max_patches=3)
    tower = _TOWER | {"image_size": [16, 16], "patch_size": [4, 4]}
    return "<context>", {"model_type": "qwen2"}, tower, ids, images, {"image_seq_length": 4}


def _added(words, token, name=None):
    words.add_tokens([token], special_tokens=True)
    if name:
        words._set_model_specific_special_tokens({name: token})
    return words.convert_tokens_to_ids(token)


class Seer:
    """A saved model of one family, with the stock processor that it was made with."""

    def __init__(self, family, folder, seed=0, **sizes):
        words, self.folder = calculator.tokenizer(), Path(folder)
        describe = _qwen if family.startswith("qwen") else globals()[f"_{family}"]
        mark, text, tower, more, images, options = describe(family, words)
        words.chat_template = calculator.TEMPLATE.replace("{{ m.content }}", _PARTS.replace("MARK", mark))
        text = _TEXT | text | sizes | {"vocab_size": len(words)}
        self.config = hf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **more)
        torch.manual_seed(seed)
        model = hf.AutoModelForImageTextToText.from_config(self.config)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        kind = hf.models.auto.processing_auto.PROCESSOR_MAPPING[type(self.config)]
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        absent = dict.fromkeys({"video_processor", "feature_extractor"} & set(kind.get_attributes()))
        self.processor = unchecked(image_processor=images, tokenizer=words, **absent, **options)
        for part in (model, words, images):
            part.save_pretrained(folder)
        (self.folder / "processor_config.json").write_text(json.dumps({"processor_class": kind.__name__} | options))
        self.processor.tokenizer = hf.AutoTokenizer.from_pretrained(folder)  # some families impose their own class
        self.media_ids = [x for x in (self.config.image_token_id, getattr(self.config, "video_token_id", None)) if x]

    def model(self, folder=None):
        return hf.AutoModelForImageTextToText.from_pretrained(folder or self.folder).eval()

    def inputs(self, messages, images, reply_ids=()):
        """The processor's tensors for a prompt, followed by a reply's ids."""
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        pixels = [[Image.open(image).convert("RGB") for image in images]] if images else None
        inputs = dict(self.processor(text=[text], images=pixels, add_special_tokens=False, return_tensors="pt"))
        reply = torch.tensor([reply_ids], dtype=torch.long)
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            rest = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}.get(name, torch.zeros_like(reply))
            inputs[name] = torch.cat([inputs[name], rest], 1)
        return inputs

    def logprobs(self, model, messages, images, reply, is_sampled=False):
        """Those of one reply, which is a text or ids. A sampled one was drawn from all but the placeholders."""
        ids = self.processor.tokenizer.encode(f"{reply}<|end|>") if isinstance(reply, str) else reply
        logits = model(**self.inputs(messages, images, ids), use_cache=False).logits[0, -len(ids) - 1 : -1].double()
        if is_sampled:
            logits = logits.index_fill(1, torch.tensor(self.media_ids), -torch.inf)
        return logits.log_softmax(1)[range(len(ids)), ids]

    def step_error(self, model, exported):
        """How far the step of plain SGD to `exported` is from the model's gradient: in the text, and in the tower."""
        trained = dict(self.model(exported).named_parameters())
        seen, right = ([], []), ([], [])
        for name, weight in model.named_parameters():
            is_tower = not any(word in name for word in ("language_model", "text_model", "lm_head"))
            seen[is_tower].append((weight - trained[name]).detach().flatten())
            right[is_tower].append((torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten())
        return [
            float((torch.cat(a) - torch.cat(b)).norm() / torch.cat(b).norm()) for a, b in zip(seen, right, strict=True)
        ]


def weights_in(folder):
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def draw(folder):
    """Write a.png and b.png, of one size, and c.png."""
    noise = np.random.default_rng(0)
    for name, shape in {"a": (24, 40, 3), "b": (24, 40, 3), "c": (48, 16, 3)}.items():
        Image.fromarray(noise.integers(256, size=shape, dtype=np.uint8)).save(Path(folder, f"{name}.png"))


def ask(*parts):
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": "user", "content": content}


def say(text):
    return {"role": "assistant", "content": text}


# Two replies to one image, the same text with another, an image twice in a row, two turns, and no image.
PROMPTS = [
    ([ask(None, "What is it?")], ["a.png"], "A cat."),
    ([ask(None, "What is it?")], ["a.png"], "Only noise, " * 5),
    ([ask(None, "What is it?")], ["b.png"], "A cat."),
    ([ask("Alike? ", None, None)], ["c.png", "c.png"], "Y"),
    ([ask(None, "What is it?"), say("A cat."), ask("And ", None, "?")], ["a.png", "c.png"], "A tall dog."),
    ([ask("Hello")], [], "Hi."),
]
