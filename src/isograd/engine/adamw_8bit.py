"""Adapt bitsandbytes' AdamW, whose two moments take a byte each."""

from typing import Any

from isograd.core.errors import needing_extra

with needing_extra("quantize"):
    from bitsandbytes import optim


class AdamW8bit(optim.AdamW8bit):
    """Lets a group set its own `optim_bits`, and loads a state whose values are all tensors."""

    def get_config(self, group_index: int, index: int, group: dict[str, Any]) -> dict[str, Any]:
        """Return the settings for one weight, with the `optim_bits` of its group."""
        return super().get_config(group_index, index, group) | {"optim_bits": group.get("optim_bits", 8)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, and turn each step count into the int that the kernels take."""
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["step"] = int(state["step"])
