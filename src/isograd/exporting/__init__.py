"""Write a trained model as a folder that transformers and vLLM can load. Start at `model.py`.

- A run's end calls `engine.policy.Policy.export`. That writes a whole model with `export_weights`, or an adapter with
  `lora.adapter.save_adapter` and `save_beside_weights`.
- `isograd export` (`commands/export.py`) and --merge-lora call `export_source`, which loads a stored model, merges any
  adapter, and then calls `export_weights`.
"""
