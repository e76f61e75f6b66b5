"""Run one step of a transformers Trainer, or of a TRL trainer, on the audit's micro-batches and optimiser."""

import tempfile
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from isograd.audit.offline.collate import Tensors
from isograd.audit.offline.step_call import StepFunction
from isograd.audit.offline.tiny_model import BOS_ID, EOS_ID, FIRST_ORDINARY_ID, PAD_ID, VOCAB_SIZE
from isograd.core.errors import require

_DEFAULT_SETTINGS = {"bf16": False, "gradient_checkpointing": False}
_FIXED_SETTINGS = {
    "max_steps": 1,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "logging_nan_inf_filter": False,
    "dataloader_pin_memory": False,
}
_SET_FOR_EACH_CALL = ("gradient_accumulation_steps", "output_dir")
# These logged values describe the run, not the batch.
_IGNORED_LOG_KEYS = ("epoch", "step", "learning_rate", "total_flos", "step_time")


def trainer_step(
    build_trainer: Callable[..., Any],
    config_class: Any,
    settings: dict[str, Any],
    convert: Callable[[list[Tensors]], list[Tensors]] = list,
) -> StepFunction:
    """Return a step function that builds a transformers Trainer, runs its real loop once, and returns what it logged.

    Args:
        build_trainer: a Trainer class, or a function that takes its `model`, `args` and `optimizers`.
        config_class: TrainingArguments, or a subclass.
        settings: the user's keyword arguments for `config_class`.
        convert: turns the audit's micro-batches into those that the trainer's data loader would give.
    """
    import transformers

    reserved = settings.keys() & {*_FIXED_SETTINGS, *_SET_FOR_EACH_CALL}
    require(not reserved, f"the audit sets {', '.join(sorted(reserved))} itself: leave that out of the settings")
    all_settings = _DEFAULT_SETTINGS | settings | _FIXED_SETTINGS

    def step(model: Any, micro_batches: list[Tensors], optimizer: Any) -> dict[str, float]:
        transformers.logging.set_verbosity_error()
        with tempfile.TemporaryDirectory() as folder:
            args = config_class(output_dir=folder, gradient_accumulation_steps=len(micro_batches), **all_settings)
            constant_schedule = LambdaLR(optimizer, lambda _: 1.0)
            trainer = build_trainer(model=model, args=args, optimizers=(optimizer, constant_schedule))
            trainer.remove_callback(transformers.PrinterCallback)
            dataset: Any = convert(micro_batches)
            trainer.get_train_dataloader = lambda: DataLoader(dataset, batch_size=None)
            trainer.train()
        logged = trainer.state.log_history[0]
        return {name: value for name, value in logged.items() if name not in _IGNORED_LOG_KEYS}

    return step


def placeholder_data(record: dict[str, Any]) -> dict[str, Any]:
    """Return the tokenizer and data set that a TRL trainer needs to be built, and never trains on, as keywords."""
    import datasets
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    datasets.disable_progress_bars()
    vocab = {str(token): token for token in range(VOCAB_SIZE)}  # each token's text is its id
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocab, unk_token=str(FIRST_ORDINARY_ID))),
        pad_token=str(PAD_ID),
        bos_token=str(BOS_ID),
        eos_token=str(EOS_ID),
    )
    return {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list([record, record])}
