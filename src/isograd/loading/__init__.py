"""Load a model from a folder, the Hub, an earlier run, or a Python caller's own object.

Start at `open_model.py`. It turns a name into a source, which reads the config, tokenizer and weights on
demand. A source is a `Pretrained`, or one of its subclasses `Adapter` and `LoadedModel`.
"""
