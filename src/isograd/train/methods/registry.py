"""List each training method under the name of its command."""

from isograd.train.methods.base import Method
from isograd.train.methods.distill import Distill
from isograd.train.methods.dpo import DPO
from isograd.train.methods.grpo import GRPO
from isograd.train.methods.kto import KTO
from isograd.train.methods.ppo import PPO
from isograd.train.methods.reward_model import RewardModelling
from isograd.train.methods.sft import SFT

METHODS: dict[str, type[Method]] = {
    "sft": SFT,
    "dpo": DPO,
    "kto": KTO,
    "reward": RewardModelling,
    "grpo": GRPO,
    "ppo": PPO,
    "distill": Distill,
}
