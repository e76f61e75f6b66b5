"""Losses and advantage estimators are pure functions of whole examples. They import only torch and `core`."""

from isograd.losses.advantages import Whiten, discounted_returns, gae, group_advantages
from isograd.losses.base import Loss
from isograd.losses.corrections import Correction, Reject
from isograd.losses.distill import Distill, Divergence
from isograd.losses.kl import KL
from isograd.losses.moe import BalanceLoss
from isograd.losses.named import named
from isograd.losses.policy import PolicyLoss
from isograd.losses.preference import DPO, KTO, BradleyTerry, kto_reference_point
from isograd.losses.surrogates import (
    CISPO,
    DRO,
    GMPO,
    GSPO,
    PPO,
    SAPO,
    SFT,
    VESPO,
    ImportanceSampling,
    Reinforce,
)
from isograd.losses.value import ValueLoss

__all__ = [
    "CISPO",
    "DPO",
    "DRO",
    "GMPO",
    "GSPO",
    "KL",
    "KTO",
    "PPO",
    "SAPO",
    "SFT",
    "VESPO",
    "BalanceLoss",
    "BradleyTerry",
    "Correction",
    "Distill",
    "Divergence",
    "ImportanceSampling",
    "Loss",
    "PolicyLoss",
    "Reinforce",
    "Reject",
    "ValueLoss",
    "Whiten",
    "discounted_returns",
    "gae",
    "group_advantages",
    "kto_reference_point",
    "named",
]
