"""List the options of each training method under the name of its command."""

from isograd.config.options.method import MethodConfig
from isograd.config.options.offline import DPOConfig, KTOConfig, RewardModelConfig, SFTConfig
from isograd.config.options.online import DistillConfig, GRPOConfig, PPOConfig

METHODS: dict[str, type[MethodConfig]] = {
    kind.method: kind
    for kind in (SFTConfig, DPOConfig, KTOConfig, RewardModelConfig, GRPOConfig, PPOConfig, DistillConfig)
}
