"""A base class that decouples the attribute names of torch modules from the weight names in files."""

from typing import Any

from torch import nn

from densedisp_edge.graph.weight_names import STORED_NAMES


class StoredModule(nn.Module):
    """A module that registers each submodule and parameter under its name in `STORED_NAMES`.

    For example, `network.penalty_network` is `guide` in `state_dict()`, `named_modules()` and exported graphs.
    Assigning weights to an attribute that the table lacks raises AttributeError, so a rename cannot change a file.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        stored_name = STORED_NAMES.get(name, name)
        has_weights = isinstance(value, nn.Parameter) or (isinstance(value, nn.Module) and list(value.parameters()))
        if has_weights and stored_name not in STORED_NAMES.values():
            raise AttributeError(f"The attribute '{name}' holds weights. Add it to graph.weight_names.STORED_NAMES.")
        super().__setattr__(stored_name, value)

    def __getattr__(self, name: str) -> Any:
        stored_name = STORED_NAMES.get(name, name)
        return super().__getattr__(name) if stored_name == name else getattr(self, stored_name)
