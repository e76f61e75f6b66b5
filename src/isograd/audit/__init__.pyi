from . import adapters as adapters
from .adapters import as_adapter as as_adapter
from .findings import Finding as Finding, Report as Report
from .hf_trainer import placeholder_data as placeholder_data, trainer_step as trainer_step
from .live.verdict import audit_live as audit_live
from .offline.diagnosis import assert_clean as assert_clean, audit as audit
from .offline.tiny_model import PAD_ID as PAD_ID, VOCAB_SIZE as VOCAB_SIZE
