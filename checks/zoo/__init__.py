"""Check isograd against stock transformers and PEFT, on a tiny random model of each family. See docs/models.md."""
