from . import losses as losses
from .api.calls import (
    chat as chat,
    distill as distill,
    dpo as dpo,
    eval as eval,
    export as export,
    grpo as grpo,
    kto as kto,
    ppo as ppo,
    reward as reward,
    sft as sft,
)
from .commands.chat import Chat as Chat
from .core.aggregation import Aggregation as Aggregation
from .core.errors import EpisodeFailed as EpisodeFailed, InputError as InputError, Notice as Notice
from .core.ledger import Ledger as Ledger
from .core.metrics import Derived as Derived, Max as Max, Mean as Mean, Min as Min, Sum as Sum
from .core.terms import Term as Term
from .core.tokens import Tokens as Tokens
from .engine.engine import Engine as Engine
from .engine.padded import score as score
from .head.rows import from_logits as from_logits
from .models.language_model import LanguageModel as LanguageModel
from .runs.run_log import RunLog as RunLog, read_run as read_run
from .runtime.tool import Tool as Tool
from .sampling.sampler import Sampler as Sampler
from .sampling.settings import Sample as Sample, Sampling as Sampling
from .sequences.example import Example as Example
from .train.callbacks import Step as Step
from .train.saving.results import Result as Result

__version__: str
